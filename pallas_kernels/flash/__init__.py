"""What the kernels of FlashAttention-2 (Dao, arXiv:2307.08691) share on every backend."""
