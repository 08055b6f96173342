"""`paddle.Model`, Paddle's high-level API."""

import paddle

from twinstep.paddle import GradScaler
from twinstep.trainers import checks


def fuse(model: paddle.Model, scaler: GradScaler | None = None) -> GradScaler | None:
    """Call it after `model.prepare` and before `model.load`. Returns the scaler in use, if any."""
    checks.instance(model, paddle.Model)
    if model._optimizer is None:
        raise RuntimeError("call fuse() after model.prepare(optimizer, ...)")
    checks.optimizer(model._optimizer)
    scales_loss, settings = model._adapter._amp_level != "O0", model._adapter._amp_configs
    checks.scaler(scaler, GradScaler, scales_loss, "amp_configs of level O1 or O2")
    if scaler is not None and settings:
        raise ValueError(f"amp_configs sets {', '.join(sorted(settings))}; give that to the scaler")
    if scales_loss and scaler is None:
        scaler = GradScaler(**settings)
        if model._scaler is not None and model._scaler.is_enable():  # it has trained already
            scaler.load_state_dict(model._scaler.state_dict())
    model._scaler = scaler
    checks.always_measure(model._optimizer)
    return scaler
