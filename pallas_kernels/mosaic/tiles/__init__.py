"""Tiles of 64×64 for the tensor cores of any GPU since Ampere: in registers, in shared memory, copied and multiplied.

One warpgroup works on a tile. A kernel written with these runs on wgmma on Hopper and on `mma.sync` elsewhere.
"""
