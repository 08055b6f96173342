"""Our state in the checkpoints of PaddleFormers.

Its three formats split, merge and rename the entries of a state dict by stock's names, and each
fails at a name that it does not know. So the Trainer is shown stock's entries only. The rest, which
is the exact step counts and the optimizer's extras, goes into one small file beside them.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import paddle

from twinstep.core import checks
from twinstep.core.notices import TwinstepWarning
from twinstep.paddle import ClipGradByAdaptiveNorm, CombinedOptimizer
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.state.state_dict import without_tags

FILE, _VERSION = "twinstep.pdstate", 1


def _stock_entries(state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    return without_tags(state_dict())


def show_stock_entries(optimizer: Any) -> None:
    """A CombinedOptimizer's state dict is saved as it is, since its format splits no entries."""
    if "state_dict" not in vars(optimizer) and not isinstance(optimizer, CombinedOptimizer):
        optimizer.state_dict = partial(_stock_entries, optimizer.state_dict)


def refuse_unsaveable(optimizer: Any, args: Any) -> None:
    """Says before the first step what the first save, or the resume, would fail at."""
    options = optimizer._options
    formats = {args.save_checkpoint_format, args.load_checkpoint_format}
    is_split = args.tensor_model_parallel_size > 1 or (bool(args.sharding) and args.split_param)
    is_spread = is_split or bool(args.sharding) or args.pipeline_model_parallel_size > 1
    if isinstance(optimizer, CombinedOptimizer) and (is_spread or formats != {"sharding_io"}):
        raise NotImplementedError(
            "PaddleFormers can save and resume a CombinedOptimizer only in the format sharding_io, "
            "and without sharding, tensor or pipeline parallelism"
        )
    clips = (group.clip for group in optimizer._request().groups)
    if is_spread and any(isinstance(clip, ClipGradByAdaptiveNorm) for clip in clips):
        raise NotImplementedError(
            "PaddleFormers cannot save the running norms of a ClipGradByAdaptiveNorm under "
            "sharding, tensor or pipeline parallelism"
        )
    others = sorted(formats & {"unified_checkpoint", "sharding_io"})
    if not (others or is_split):
        return
    if options.master_weights == "remainder":
        found = "master_weights='remainder'"
    elif options.moment_dtype not in ("float32", "bfloat16"):
        found = f"moment_dtype={options.moment_dtype!r}"
    elif options.master_weights == "stochastic" and "unified_checkpoint" in formats:
        found = "master_weights='stochastic'"
    else:
        return
    raise NotImplementedError(
        f"PaddleFormers cannot save and resume the state of {found} under "
        f"{others[0] if others else 'split_param or tensor parallelism'}; it can in a "
        "flex_checkpoint of weights that are not split"
    )


def _names(trainer: Any, optimizer: Any) -> dict[int, str]:
    """By position in the optimizer, the model's name of each parameter that has state."""
    structured = {t.name: name for name, t in trainer.model.state_dict().items()}
    params = optimizer._request().params
    return {i: structured.get(params[i].name, params[i].name) for i in optimizer._records()}


def save(trainer: Any, optimizer: Any, folder: Path) -> None:
    """It is a collective. The file is the same in any layout of the ranks."""
    records = optimizer._records()
    own = {name: records[i]["step"].item() for i, name in _names(trainer, optimizer).items()}
    steps = {
        name: n for each in FRAMEWORK.ranks(None).gather_objects(own) for name, n in each.items()
    }
    if trainer.args.should_save:
        folder.mkdir(parents=True, exist_ok=True)
        saved = {"version": _VERSION, "steps": steps, "extras": optimizer._extras()}
        paddle.save(saved, str(folder / FILE))


@contextmanager
def loading(trainer: Any, optimizer: Any, folder: Path) -> Iterator[None]:
    """Goes around the Trainer's load. It is a collective, since not every node may have the file.

    A checkpoint of stock's has none, and its step counts then come from the powers of the betas.
    """
    own = paddle.load(str(folder / FILE)) if (folder / FILE).exists() else None
    saved = next(filter(None, FRAMEWORK.ranks(None).gather_objects(own)), None)
    if saved is None:
        yield
        return
    checks.format_version(str(folder / FILE), saved.get("version"), _VERSION)
    optimizer._check_extras(saved["extras"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*powers have underflowed", TwinstepWarning)
        yield
        names = _names(trainer, optimizer).items()
    steps = {position: saved["steps"][name] for position, name in names if name in saved["steps"]}
    optimizer._load_counts(steps, saved["extras"])
