"""The passes that read the state, for GPUs without wgmma. The intra-chunk passes are the same as on Hopper.

Some of these GPUs have room for only twelve tiles, so a block is one warpgroup, whose operands stream through a ring.
The state's gradient goes through memory, from `scans` to `bwd_products`.
"""
