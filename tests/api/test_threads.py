"""Every verb runs torch on one thread, and leaves the caller's setting as it was."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import lipreg


class Watch(TorchFunctionMode):
    """Notes torch's threads at each operation, and whenever it is read as a (missing) path."""

    def __init__(self):
        super().__init__()
        self.counts = set()

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.counts.add(torch.get_num_threads())
        return function(*arguments, **options or {})

    def __fspath__(self):
        self.counts.add(torch.get_num_threads())
        return "missing.nii"


@pytest.fixture
def watch():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield (watch := Watch())
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert (watch.counts, after) == ({1}, 3)


@pytest.mark.parametrize(
    "verb", ["register", "followup", "apply", "accumulate", "evaluate", "maps", "register_phases"]
)
def test_a_verb_is_on_one_thread_from_its_start(verb, watch):
    count = 1 if verb in ("evaluate", "maps", "register_phases") else 2
    with pytest.raises(lipreg.InputError, match="missing"):
        getattr(lipreg, verb)(*[watch] * count)


def test_a_result_computes_on_one_thread(known, watch, tmp_path):
    result, points = known.result, known.fixed.corners().mean(0)[None]
    with watch:
        result.to_fixed(result.to_moving(points))
        result.warp(result.jacobian_determinant(), to="moving")
        result.displacement_field()
        lipreg.export(result, tmp_path / "field.nii")
