"""torchtitan's optimizer container, schedulers and clip, over FSDP2 on two ranks."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torchtitan.components.optim import optimizer as stock
from torchtitan.components.optim.optim import Optim
from torchtitan.distributed.utils import clip_grad_norm_

import twinstep.torch as ts
from helpers import assert_same_bits
from twinstep.trainers.torchtitan import fuse

STEPS, SAVED = 6, 3


def configuration(**settings):
    """Two optimizers, so that the flat state dict has two owners."""
    optimizers = [
        stock.Adam.Config(pattern="bias", lr=0.02, weight_decay=0.1),
        stock.AdamW.Config(pattern=".*", lr=0.01, betas=(0.7, 0.9), weight_decay=0.5, **settings),
    ]
    return Optim.Config(optimizer=stock.OptimizersContainer.Config(optimizers=optimizers))


class Run:
    """Without `options` it is stock's. A second run starts from other weights, and must load."""

    def __init__(self, w, options=None, dtype=torch.float32, seed=0, **settings):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(6, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)
        self.w, self.dtype = w, dtype
        self.model = fully_shard(torch.nn.Sequential(*layers).to(dtype))
        config = configuration(**settings)
        config.lr_scheduler.warmup_steps = 2
        if options is not None:
            fuse(config, **options)
        self.container = config.optimizer.build(model_parts=[self.model])
        self.schedules = config.lr_scheduler.build(optimizers=self.container, training_steps=STEPS)
        self.parts = {"model": self.model, "optimizer": self.container, "schedule": self.schedules}

    def train(self, steps):
        for step in steps:
            x = torch.randn(4, 6, generator=torch.Generator().manual_seed(2 * step + self.w.rank))
            self.container.zero_grad()
            (self.model(x.to(self.dtype)) - 1).square().mean().backward()
            clip_grad_norm_(self.model.parameters(), 0.1, foreach=True)
            self.container.step()
            self.schedules.step()
        return self

    def save(self, name):
        dcp.save(self.parts, checkpoint_id=self.w.folder / name)
        return self

    def load(self, name):
        dcp.load(self.parts, checkpoint_id=self.w.folder / name)
        return self

    def weights(self):
        return np.concatenate(
            [p.full_tensor().detach().float().ravel() for p in self.model.parameters()]
        )

    def state(self):
        local, numpy = self.w.d.fw.local, self.w.d.numpy
        held = (state for optimizer in self.container for state in optimizer.state.values())
        return [self.weights(), [{k: numpy(local(v)) for k, v in state.items()} for state in held]]


def case_it_follows_stock_from_either_ones_checkpoint(w):
    first, rest = range(SAVED), range(SAVED, STEPS)
    expected = Run(w).train(first).save("stock").train(rest).weights()
    ours = Run(w, {}).train(first).save("ours").train(rest)
    assert [isinstance(each, ts.FusedAdamW) for each in ours.container] == [False, True]
    assert all(isinstance(each, ts.FusedAdam) for each in ours.container)
    forth, back = Run(w, {}, seed=1).load("stock"), Run(w, seed=1).load("ours")
    for run in (ours, forth.train(rest), back.train(rest)):
        np.testing.assert_allclose(run.weights(), expected, atol=1e-6)


def case_it_resumes_with_the_same_bits(w):
    """A save before the first step makes the state by a step of its own, and takes that back."""
    for number, (options, dtype) in enumerate(
        [
            ({}, torch.float32),
            ({"moment_dtype": "bfloat16", "seed": 3}, torch.float32),
            ({}, torch.bfloat16),
            ({"master_weights": "remainder"}, torch.bfloat16),
            ({"master_weights": "stochastic", "seed": 3}, torch.bfloat16),
        ]
    ):
        expected = Run(w, options, dtype).train(range(STEPS)).state()
        for saved in (0, SAVED):
            name = f"{number}-{saved}"
            first = Run(w, options, dtype).train(range(saved)).save(name)
            second = Run(w, options | {"seed": 0}, dtype, seed=1).load(name)
            for run in (first, second):
                assert_same_bits(run.train(range(saved, STEPS)).state(), expected)


def case_its_own_moment_dtype_is_ours(w):
    _, adamw = Run(w, {}, moment_dtype="bfloat16").train([0]).container
    assert {state["exp_avg"].dtype for state in adamw.state.values()} == {torch.bfloat16}
    assert "moment_dtype='bfloat16'" in repr(adamw)


def case_what_fuse_refuses(w):
    with pytest.raises(TypeError, match="got lr=, which is not an option"):
        fuse(configuration(), lr=0.1)
    with pytest.raises(ValueError, match="set its max_norm"):
        fuse(configuration(), grad_clip=1.0)
    with pytest.raises(TypeError, match="cannot run under a trainer"):
        fuse(configuration(), sharding=ts.Sharding())
    with pytest.raises(ValueError, match="has no Adam or AdamW"):
        fuse(Optim.Config())
    with pytest.raises(TypeError, match=r"takes a torchtitan\..*Config"):
        fuse(Run(w).container)
