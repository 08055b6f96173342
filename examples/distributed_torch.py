"""ZeRO-2 on two ranks, each with its own data:

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed_torch.py
"""

import os

import torch
import torch.distributed as dist

import twinstep.torch as ts

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(dist.get_rank())

model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
model.to(device)  # first, and with no DistributedDataParallel around it
optimizer = ts.DistributedFusedAdam(model.parameters(), 0.01, grad_clip=ts.ClipGradByGlobalNorm(1))
scaler = ts.GradScaler()

for x in torch.randn(200, 32, 8, device=device):
    loss = (model(x) - x[:, :1].sin()).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

ts.save_checkpoint("zero2.safetensors", model, optimizer, scaler)  # on every rank
if dist.get_rank() == 0:
    print(f"loss {loss.item():.4f}, gradient norm {optimizer.grad_norm.item():.4f}")
dist.destroy_process_group()
