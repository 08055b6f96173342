"""Our state in the checkpoints of PaddleFormers and PaddleNLP.

Their formats split, merge and rename the entries of a state dict by stock's names, and each
fails at a name that it does not know. So the Trainer is shown stock's entries only. The rest, which
is the exact step counts and the optimizer's extras, goes into one small file beside them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from twinstep.core import checks
from twinstep.core.atomic import commit
from twinstep.paddle import ClipGradByAdaptiveNorm, CombinedOptimizer
from twinstep.paddle.framework import FRAMEWORK
from twinstep.paddle.optimizer.state.state_dict import without_tags

FILE, _VERSION = "twinstep.pdstate", 1


class Saving(NamedTuple):
    """How a trainer saves and loads its optimizer."""

    library: str
    formats: set[str]
    verbatim: str  # the format that holds a state dict as it is
    is_split: bool  # whether a parameter is cut over ranks
    is_spread: bool  # whether ranks have different state
    remedy: str  # for state that stock has no name for


def _stock_entries(state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    return without_tags(state_dict())


def show_stock_entries(optimizer: Any) -> None:
    """Hides our entries in `state_dict`, but not a CombinedOptimizer's, which are never split."""
    if "state_dict" not in vars(optimizer) and not isinstance(optimizer, CombinedOptimizer):
        optimizer.state_dict = partial(_stock_entries, optimizer.state_dict)


def refuse_unsaveable(optimizer: Any, saving: Saving) -> None:
    """Refuses before the first step the state that a save or a resume would fail at."""
    library, formats, verbatim, is_split, is_spread, remedy = saving
    if isinstance(optimizer, CombinedOptimizer) and (is_spread or formats != {verbatim}):
        raise NotImplementedError(
            f"{library} can save and resume a CombinedOptimizer only in the format {verbatim}, "
            "and without sharding, tensor or pipeline parallelism"
        )
    clips = (group.clip for group in optimizer._request().groups)
    if is_spread and any(isinstance(clip, ClipGradByAdaptiveNorm) for clip in clips):
        raise NotImplementedError(
            f"{library} cannot save the running norms of a ClipGradByAdaptiveNorm under "
            "sharding, tensor or pipeline parallelism"
        )
    others = sorted(formats & {"unified_checkpoint", "sharding_io"})
    if not (others or is_split):
        return
    options = optimizer._request().formats()
    masters = {each.master_weights for each in options}
    if "remainder" in masters:
        found = "master_weights='remainder'"
    elif any(each.moment_dtype == "int8" for each in options):
        found = "moment_dtype='int8'"
    elif "stochastic" in masters and "unified_checkpoint" in formats:
        found = "master_weights='stochastic'"
    else:
        return
    raise NotImplementedError(
        f"{library} cannot save and resume the state of {found} under "
        f"{others[0] if others else 'split_param or tensor parallelism'}; {remedy}"
    )


def _names(trainer: Any, optimizer: Any) -> dict[int, str]:
    """Returns the model's name for each parameter that has state, by position in the optimizer."""
    structured = {t.name: name for name, t in trainer.model.state_dict().items()}
    params = optimizer._request().params
    return {i: structured.get(params[i].name, params[i].name) for i in optimizer._records()}


def save(trainer: Any, optimizer: Any, folder: Path) -> None:
    """Writes our file, which is the same in any layout of the ranks. All ranks must call it."""
    records = optimizer._records()
    names = _names(trainer, optimizer).items()
    own = {name: records[i]["step"].item() for i, name in names if "step" in records[i]}
    steps = {
        name: n for each in FRAMEWORK.ranks(None).gather_objects(own) for name, n in each.items()
    }
    if trainer.args.should_save:
        folder.mkdir(parents=True, exist_ok=True)
        saved = {"version": _VERSION, "steps": steps, "extras": optimizer._extras()}
        paddle.save(saved, str(folder / FILE))


@contextmanager
def loading(trainer: Any, optimizer: Any, folder: Path) -> Iterator[None]:
    """Wraps the Trainer's load. All ranks must call it, since not every node may have the file.

    A checkpoint of stock's has none, and its step counts then come from the powers of the betas.
    """
    own = paddle.load(str(folder / FILE)) if (folder / FILE).exists() else None
    saved = next(filter(None, FRAMEWORK.ranks(None).gather_objects(own)), None)
    if saved is None:
        yield
        return
    checks.format_version(str(folder / FILE), saved.get("version"), _VERSION)
    optimizer._check_extras(saved["extras"])
    yield
    request, steps = optimizer._state_request(optimizer._request()), saved["steps"]
    names = _names(trainer, optimizer).items()
    counts = [(request.wanted(FRAMEWORK, i), steps[name]) for i, name in names if name in steps]
    puts = [optimizer._engine.state.prepare_count(*count) for count in counts]
    commit(*puts, optimizer._prepare_extras(request, saved["extras"]))
