"""FP8 casts with delayed scaling, and the linear layer that uses them.

A cast uses the delayed scale if its layer is being trained and its quantizer has been updated.
Otherwise it uses the tensor's own scale, so that the first step, and a backward pass in eval mode
or under LoRA, are within FP8's rounding. A scale of 1 stands for none yet. A layer that is being
trained records its amaxes, also under `no_grad`. All micro-batches of a step share one row of the
history, and a step that our scaler skips advances the scales too.

An update follows Transformer Engine's rule, with two changes. An infinite amax leaves the history
and the scale as they are, and the scale is clamped to [2^-126, 2^126].

Beside the products, a bfloat16 layer moves 4 bytes for each element of its input, weight and output
gradient in torch. It moves 8 in Paddle, whose product needs a pass that applies the scales, and 12
if the products are dequantized. Own scales add 2. tests/fp8/test_fp8_products.py counts them, and
the widths in docs/fp8.md follow from them.
"""
