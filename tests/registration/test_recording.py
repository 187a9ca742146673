"""What a CUDA graph demands of a stage's step, checked on any device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lipreg
from lipreg.nn import training

# These wait for the device, or copy from the host.
FORBIDDEN = ("_local_scalar_dense", "nonzero", "lift_fresh", "linalg_eigh", "check_errors")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        numbers = [value for value in (*args, *(kwargs or {}).values()) if type(value) is float]
        self.calls.append((str(function), numbers))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("network", ["ffn", "siren"])
def test_every_step_is_the_same_and_never_waits(phantom, monkeypatch, network):
    stages = []

    def watched(step, calls):
        stages.append([])
        for number, call in enumerate(calls):
            if number in (1, 20):
                with Operations() as operations:
                    loss = step(*call)
                stages[-1].append(operations.calls)
                yield loss
            else:
                yield step(*call)

    monkeypatch.setattr(training, "starmap", watched)
    lipreg.register(
        phantom.fixed, phantom.moving, quality="fast", region="lungs", network=network, device="cpu"
    )
    assert len(stages) == 3
    for recorded, later in stages:
        assert recorded == later
        assert any("grid_sampler_3d_backward" in name for name, _ in recorded)
        assert not [name for name, _ in recorded if any(word in name for word in FORBIDDEN)]


def test_a_callers_precision_is_set_aside_and_restored():
    products = torch.backends.mkldnn.matmul
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        with training.full_precision(torch.device("cpu")):
            assert products.fp32_precision == "ieee"
        assert products.fp32_precision == "bf16"
    finally:
        products.fp32_precision = before
