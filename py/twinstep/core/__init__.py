"""Everything that does not depend on a framework. `framework.Framework` is its window on one.

The source uses these words:

- Stock: the framework's own class or function, which ours replaces.
- Rule: the arithmetic that turns a gradient and its state into an update, such as Adam.
- Shim: the C++ that registers the operators with a framework.
- Request: an optimizer's parameters and settings at one moment, in no framework's terms.
- Watch: a list of the Python values that a request was read from, which one C call compares.
- Plan: a table of each parameter's size, dtypes and tensors of state, reused between steps.
- Handle: a weak reference to a tensor of state or a Paddle parameter, which the operator follows to
  its present memory. Passing handles is cheaper than passing each tensor.
- Record: one parameter's state by name, which is its step count, the rule's arrays and its master.
- Extras: the state that belongs to no parameter, such as the seed.
- Tag: in Paddle, a small tensor beside each parameter's accumulators, with its step count and the
  extras.
- Scope: the gradients under one norm. Scope 0 is all of them, and each clip has another.
- Slot: a parameter's position in its optimizer.
- Tile: up to 4,096 elements of one tensor, the unit of work and of summation.
- Piece: the part of a tile that one warp updates.
- Site: a device, with the ranks over which its sums are added.
- Axes: process groups, one for each axis of a device mesh.
- Placement: what this rank holds of each parameter, and which ranks hold the rest. DTensors,
  `process_group=` and `sharding=` all come down to one.
- `mp_groups`: process groups whose ranks hold other parameters, as pipeline stages do.
- Facts: named values that must be equal on all ranks.
- Fragment: the elements of one parameter that a rank has under `sharding=`.
- Marker: what stands in for a `p.grad` that an optimizer has taken. It is a tensor without memory
  in torch, and a subclass of the parameter in Paddle.
- Verdict: a number on the device, which is -1 before any gradient is measured, then 0, or 1 after
  an overflow.
- Alarm: a cell on the device, by which a stand-alone clip tells the next step to look at its
  gradients.
- Notice: words in pinned memory, by which a kernel asks for a warning without a wait.
- Action: a function that only copies and assigns, so that `commit` can repeat it after an
  interruption.
- Guard: a protection against spikes, which is the spike rule or a clip of each tensor.
- Own scale: the FP8 scale that a tensor's largest finite value calls for, as opposed to a delayed
  one.
- Packed: stored in 8 bits.
- Window: in torch, the tensor subclass that shows packed or offloaded state.
- Member: one of the optimizers in a `CombinedOptimizer`. A foreign one is not ours.
"""
