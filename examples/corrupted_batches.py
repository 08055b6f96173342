"""Feeds a few corrupted batches to a small language model, with and without each guard.

A corrupted batch is one rare character, repeated, as a broken shard of a data set might be. Every
run has the same start and the same batches. It prints the loss on clean text, and plots that and
the gradient norm (which needs matplotlib).
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from tiny_language_model import Transformer, batches, loss_of

import twinstep.torch as ts

LR, BURST = 3e-3, 3


class Curves(NamedTuple):
    losses: torch.Tensor  # on one clean batch that is not trained on, after each step
    norms: torch.Tensor
    skipped: int


def guards() -> dict[str, dict[str, Any]]:
    return {
        "no guard": {"skip_nonfinite": True},
        "global clip": {"grad_clip": ts.ClipGradByGlobalNorm(1.0)},
        "clip of each tensor": {"grad_clip": ts.ClipGradByNorm(0.25)},
        "adaptive clip": {"grad_clip": ts.ClipGradByAdaptiveNorm(1.0)},
        "skip_spikes": {"skip_spikes": ts.SpikeRule()},
    }


def bursts(steps: int) -> list[int]:
    """The first step of each run of corrupted batches."""
    return [steps // 2, steps * 3 // 4]


def train(options: dict[str, Any], steps: int, seed: int, corrupt: bool) -> Curves:
    torch.manual_seed(seed)
    model, data, (clean,) = Transformer(), batches(steps), batches(1, 32)
    for first in bursts(steps) if corrupt else ():
        data[first : first + BURST] = ord("~")
    optimizer = ts.FusedAdamW(model.parameters(), LR, **options)
    losses, norms = [], []
    for batch in data:
        loss_of(model(batch[:, :-1]), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            losses.append(loss_of(model(clean[:, :-1]), clean))
        norms.append(optimizer.grad_norm)
    return Curves(torch.tensor(losses), torch.tensor(norms), int(optimizer.skipped_spikes))


def plot(runs: dict[str, Curves], path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    for name, (losses, norms, _) in runs.items():
        late = range(len(losses) // 3, len(losses))
        above.plot(late, losses[late], label=name, linewidth=1)
        below.semilogy(late, norms[late], linewidth=1)
    above.set(ylabel="loss on clean text")
    below.set(xlabel="step", ylabel="gradient norm")
    above.legend(ncols=3)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares the guards on corrupted batches.")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("corrupted_batches.png"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'':20}{'largest rise':>14}{'final loss':>12}{'if all clean':>14}{'skipped':>9}")
    runs, start = {}, bursts(options.steps)[0]
    for name, guard in guards().items():
        run, clean = (train(guard, options.steps, options.seed, bad) for bad in (True, False))
        rise = (run.losses - clean.losses)[start:].max()
        final, final_clean = (each.losses[-20:].mean() for each in (run, clean))
        print(f"{name:20}{rise:14.3f}{final:12.3f}{final_clean:14.3f}{run.skipped:9}", flush=True)
        runs[name] = run
    plot(runs, options.plot)


if __name__ == "__main__":
    main()
