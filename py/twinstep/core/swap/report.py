"""What was replaced, what was left, and why. Each line is printed once, as soon as it is known."""

import os
import sys

_RANKS = ("RANK", "PADDLE_TRAINER_ID", "LOCAL_RANK")  # as launchers name them, the global first

lines: list[str] = []  # since the outermost patch began


def say(line: str, on_every_rank: bool = False) -> None:
    if line in lines:
        return
    lines.append(line)
    rank = next((os.environ[name] for name in _RANKS if name in os.environ), "0")
    if rank in ("0", "-1"):
        print(f"twinstep: {line}", file=sys.stderr, flush=True)
    elif on_every_rank:
        print(f"twinstep, rank {rank}: {line}", file=sys.stderr, flush=True)


def cause(error: BaseException) -> str:
    """A refusal's first sentence. The advice after it is for programs that name our classes."""
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")


def replaced(name: str, ours: str) -> None:
    say(f"replaced {name} with {ours}")


def left(name: str, why: str) -> None:
    say(f"left {name} stock: {why}")


def handed_back(name: str, why: str) -> None:
    say(f"went back to the stock {name}: {why}", on_every_rank=True)
