"""Softmax attention on tensor cores, from Ampere on. `pallas_kernels/flash/softmax.py` has the equations."""
