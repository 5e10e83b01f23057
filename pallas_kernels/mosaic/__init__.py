"""Kernels for Pallas's Mosaic GPU backend."""
