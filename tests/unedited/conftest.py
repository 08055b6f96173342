import numpy as np
import pytest


@pytest.fixture
def make_scaler(cpu, monkeypatch):
    """Makes a stock scaler that is on. Paddle's is so only on a GPU, and with float16."""
    if cpu.name == "torch":
        return lambda: cpu.lib.amp.GradScaler("cpu", 256.0, growth_interval=2)
    module = cpu.lib.amp.grad_scaler
    place = type("Place", (), {"is_gpu_place": lambda self: True})()
    monkeypatch.setattr(
        module, "_dygraph_tracer", lambda: type("T", (), {"_expected_place": place})
    )
    monkeypatch.setattr(module, "float", lambda x: np.asarray(x).item(), raising=False)
    monkeypatch.setattr(module.amp_global_state(), "amp_dtype", "float16")
    return lambda: cpu.lib.amp.GradScaler(True, 256.0, incr_every_n_steps=2)
