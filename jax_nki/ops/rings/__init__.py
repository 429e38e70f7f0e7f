"""Collectives and collective matmuls over the chip's implicit ring, for use inside `shard_map`."""
