"""Token-by-token kernels for inference, on any GPU since Turing."""
