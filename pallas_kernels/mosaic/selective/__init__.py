"""Mamba-1's scan on any GPU since Turing. `pallas_kernels/selective/driver.py` has the equations."""
