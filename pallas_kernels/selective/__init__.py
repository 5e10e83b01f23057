"""What the selective scan's kernels share on every backend."""
