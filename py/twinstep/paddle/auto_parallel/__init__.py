"""Paddle's auto-parallel tensors, which `shard_tensor` and `shard_layer` make."""
