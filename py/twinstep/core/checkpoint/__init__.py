"""One checkpoint file for both frameworks. docs/checkpoints.md describes its use.

It is a safetensors file, whose tensors keep the orientation of the framework that saved them.
`contents.py` lists the versions. These are the keys, each followed by `/` and a tensor's name:

- `model`: a weight or a buffer. A tied weight is stored once.
- `step`: an int64 scalar. SGD counts steps only with dampening or stochastic rounding. One that
  needs no count ignores the file's, and one that finds momentum without a count starts from 1.
- `exp_avg`, `exp_avg_sq`, `max_exp_avg_sq` and `momentum_buffer`: the rule's arrays.
- `master`: float32. A remainder is saved joined, so it loads in either form.
- `average`: a WeightEMA's.
- `running_norm` and `norms_seen`: the adaptive clip's scalars.
- `foreign.tensor.<key>` and `foreign.number.<key>`: the state of a foreign member, or a program's
  own entries. They load only in their framework and orientation.

The metadata has `crc32`, which is zlib's CRC-32 of all other bytes in eight hex digits, and
`twinstep`. That is JSON with `version`, `framework`, `tied`, `linear`, `optional`, `optimizer`,
`matrices`, `scaler` and `ema`. Its `optimizer` names the update rule, and has the `settings`, and
`guards` and `members` where there are any. Files before version 4 have no checksum and no settings.

Names are torch's, so Paddle's `_mean`, `_variance`, PReLU `_weight` and InstanceNorm `scale` are
renamed, also in the arguments of `load_checkpoint`. Wrappers are known by their class and left out,
so a program's own module may be called `module`. The oldest files have wrappers in their names, and
a leading `module.` or `_layers.` is dropped if the model has no use for it. Two tensors that would
get one name keep their framework's names, and if those are equal too, the later one ends in `#2`.

A load also takes these of torch's names for Paddle's, in both directions, and biases follow their
weights. `in_proj_weight` holds `q_proj.weight`, `k_proj.weight` and `v_proj.weight` in that order,
`q_proj_weight` is `q_proj.weight`, and `multihead_attn` is `cross_attn`.

The settings of frozen parameters are not compared, and a parameter that the saved optimizer lacked
follows its group. The settings have `lazy_mode` only if it was on for some group.
"""
