"""ZeRO-2 on two ranks, each with its own data:

python -m paddle.distributed.launch --nproc_per_node 2 examples/distributed_paddle.py
"""

import paddle
import paddle.distributed as dist

import twinstep.paddle as ts

dist.init_parallel_env()
paddle.seed(dist.get_rank())

# With no DataParallel around it.
model = paddle.nn.Sequential(paddle.nn.Linear(8, 64), paddle.nn.Tanh(), paddle.nn.Linear(64, 1))
clip = ts.ClipGradByGlobalNorm(1)
optimizer = ts.DistributedFusedAdam(0.01, parameters=model.parameters(), grad_clip=clip)
scaler = ts.GradScaler()

for x in paddle.randn([200, 32, 8]):
    loss = (model(x) - x[:, :1].sin()).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

ts.save_checkpoint("zero2.safetensors", model, optimizer, scaler)  # on every rank
if dist.get_rank() == 0:
    print(f"loss {loss.item():.4f}, gradient norm {optimizer.grad_norm.item():.4f}")
