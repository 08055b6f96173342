"""Sharding of gradients and optimizer state over data-parallel ranks, known as ZeRO-2.

An optimizer with `sharding=` holds a `Shards` (`shards.py`), which reduces the gradients, gives the
engine this rank's part and gathers the weights. A framework adds its collectives (`ranks.py`), its
hooks (`optimizer/sharded.py`) and its marker (`marker.py`). Each parameter keeps a storage of its
own inside its bucket, so that any tool can save the model.

In a step, one small all-reduce on the device carries the norms, the overflow and which parameters
had a gradient. The hosts also vote on late and cleared gradients, and on a hash of the settings. So
that the vote does not wait for a GPU, torch holds it over a gloo group, and Paddle through the TCP
store where the ranks first met.

`state_dict()` never communicates, and creates any state that is missing, so that a distributed
checkpoint can be loaded into it. SGD without momentum or masters has no shards, so its state dict
loads in any layout.
"""
