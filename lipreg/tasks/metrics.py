"""How close an image is to the truth."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from lipreg.cores import sharing_cores
from lipreg.errors import InputError, LipregError
from lipreg.io.extras import require
from lipreg.tasks.raster import Source, read_matching, read_raster


@sharing_cores()
def compare(image: Source, truth: Source, *, lpips: bool = False) -> dict[str, float]:
    """PSNR in dB and SSIM, by scikit-image, and for pictures on request LPIPS, by `lpips`.

    The peak is 255 for an 8-bit truth, and otherwise the range of the truth's values.
    """
    metrics = require("skimage.metrics", "tasks")
    raster = read_raster(image, "image")
    first, second = raster.values, read_matching(truth, raster, "truth").values
    if first.shape != second.shape or min(raster.shape) < 7:
        raise InputError("the metrics need equal channels, and at least 7 pixels along each axis")
    if lpips and (raster.grid or min(raster.shape) < 32):
        raise InputError("LPIPS is defined for pictures of at least 32×32 pixels")
    low, high = (0, 255) if second.dtype == np.uint8 else (second.min(), second.max())
    peak = float(high) - float(low) or 1.0
    first, second = ((values.astype(np.float32) - low) / peak for values in (first, second))
    with np.errstate(divide="ignore"):
        scores = {"psnr": metrics.peak_signal_noise_ratio(second, first, data_range=1)}
    scores["ssim"] = metrics.structural_similarity(second, first, data_range=1, channel_axis=-1)
    if lpips:
        with torch.no_grad():
            scores["lpips"] = lpips_network()(_as_rgb(first), _as_rgb(second), normalize=True)
    return {name: float(score) for name, score in scores.items()}


@cache
def lpips_network() -> Any:
    """The AlexNet variant, whose weights torchvision downloads on first use."""
    package = require("lpips", "lpips")
    try:
        with torch.random.fork_rng(devices=[]):
            return package.LPIPS(net="alex", verbose=False)
    except OSError as error:
        raise LipregError(f"the weights for LPIPS could not be loaded: {error}") from None


def error_spectrum(image: ArrayLike, truth: ArrayLike, *, bands: int = 8) -> np.ndarray:
    """‖error‖ / ‖truth‖ in equal bands of frequency up to Nyquist's, for (*shape, C) images.

    It is 0 in a band that has been learnt, and 1 in one that is absent. Means are left out.
    """
    image, truth = np.asarray(image, float), np.asarray(truth, float)
    if image.shape != truth.shape or truth.ndim < 2:
        raise InputError(f"two (*shape, C) images are needed, not {image.shape} and {truth.shape}")
    axes = np.meshgrid(*map(np.fft.fftfreq, truth.shape[:-1]), indexing="ij")
    band = np.ceil(2 * bands * np.linalg.norm(axes, axis=0)).astype(int).ravel()

    def power(values: np.ndarray) -> np.ndarray:
        squares = np.abs(np.fft.fftn(values, axes=range(len(axes)))) ** 2
        return np.bincount(band, squares.sum(-1).ravel(), bands + 1)[1 : bands + 1]

    return np.sqrt(power(image - truth) / power(truth).clip(min=1e-30))


def _as_rgb(values: np.ndarray) -> torch.Tensor:
    channels = [0, 1, 2] if values.shape[-1] > 2 else [0, 0, 0]
    return torch.from_numpy(values[..., channels]).float().permute(2, 0, 1)[None]
