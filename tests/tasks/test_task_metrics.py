import sys
from types import SimpleNamespace

import numpy as np
import pytest

from lipreg.errors import LipregError
from lipreg.tasks import compare, error_spectrum, metrics


def test_psnr_of_a_known_error(picture):
    assert compare(picture + 2.55, picture)["psnr"] == pytest.approx(40, abs=1e-3)
    hounsfield = np.linspace(-1000, 1000, 100).reshape(10, 10)
    assert compare(hounsfield + 2, hounsfield)["psnr"] == pytest.approx(60, abs=1e-3)
    assert compare(picture, picture) == {"psnr": np.inf, "ssim": 1}


def test_error_spectrum_finds_the_band_that_is_missing():
    rows, columns = np.indices((32, 32))[..., None] * 2 * np.pi / 32
    low, high = np.sin(3 * rows), np.sin(11 * columns)
    errors = error_spectrum(low + high / 4, low + high, bands=2)
    assert errors == pytest.approx([0, 0.75], abs=1e-9)


def test_lpips_is_handed_rgb_in_the_unit_range(picture, monkeypatch):
    """A stand-in checks the call. It says nothing of LPIPS's own values."""

    def stand_in(first, second, normalize):
        assert normalize
        assert first.shape == (1, 3, 64, 80)
        return (first - second).mean()

    monkeypatch.setattr(metrics, "lpips_network", metrics.lpips_network.__wrapped__)
    monkeypatch.setitem(sys.modules, "lpips", SimpleNamespace(LPIPS=lambda **_: stand_in))
    grey = picture[..., 0]
    assert compare(grey + 25.5, grey, lpips=True)["lpips"] == pytest.approx(0.1)
    monkeypatch.setitem(sys.modules, "lpips", None)
    with pytest.raises(LipregError, match=r"\.\[lpips\]"):
        compare(grey, grey, lpips=True)
