"""Inputs, tables and plots of the task experiments."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from skimage import transform, util
from torch import Tensor, nn

from lipreg.errors import InputError
from lipreg.io.paths import suffix_of
from lipreg.io.pictures import PICTURE_SUFFIXES, read_picture
from lipreg.nn import choose_device, train
from lipreg.tasks import compare

# The defaults were tuned on scikit-image's astronaut, camera and coffee, so those are left out.
BUNDLED = (
    "chelsea.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "coins.png",
    "ihc.png",
    "retina.jpg",
    "brick.png",
    "text.png",
)
CELEBA = (218, 178)


@dataclass(frozen=True)
class Run:
    """The command line."""

    name: str
    output: Path
    data: Path | None
    full: bool
    lpips: bool

    def files(self, suffixes: tuple[str, ...]) -> list[Path]:
        """Those in the data folder, or none if there is no folder."""
        if self.data is None:
            return []
        found = sorted(path for path in self.data.glob("*") if suffix_of(path, suffixes))
        if not found:
            raise InputError(f"{self.data} holds no file that ends in {', '.join(suffixes)}")
        return found

    def pictures(self, shape: tuple[int, int] | None, count: int) -> dict[str, np.ndarray]:
        """8-bit (rows, columns, C) pictures, scaled to cover `shape` and cropped to it."""
        bundled = [Path(str(files("skimage.data") / name)) for name in BUNDLED]
        paths = (self.files(PICTURE_SUFFIXES) or bundled)[:count]
        return {path.name: _fitted(read_picture(path), shape) for path in paths}

    def score(self, image: np.ndarray, truth: np.ndarray) -> dict[str, float]:
        return compare(image.clip(0, 255), truth, lpips=self.lpips)

    def table(self, rows: list[dict], suffix: str = "") -> pd.DataFrame:
        table = pd.DataFrame(rows)
        table.to_csv(self._path(f"{suffix}.csv"), index=False)
        return table

    def plot(self, panels: dict[str, pd.DataFrame], **style: object) -> None:
        """Print each table, and draw its columns against its index."""
        figure = Figure(figsize=(4.2 * len(panels), 3.2), layout="constrained")
        for number, (label, table) in enumerate(panels.items(), 1):
            print(f"\n{label}\n{table.to_string(float_format='{:.4g}'.format)}")
            axes = figure.add_subplot(1, len(panels), number)
            table.plot(ax=axes, ylabel=label, rot=0, **style)
            axes.legend(title=table.columns.name, fontsize="x-small", title_fontsize="x-small")
        figure.savefig(self._path(".png"), dpi=80)

    def _path(self, ending: str) -> Path:
        self.output.mkdir(parents=True, exist_ok=True)
        return self.output / f"{self.name}{ending}"


def means(table: pd.DataFrame, value: str, index: str, columns: str | list[str]) -> pd.DataFrame:
    return table.pivot_table(value, index, columns, sort=False)


def random_mask(picture: np.ndarray, known: float = 0.25) -> np.ndarray:
    """True where a pixel is missing."""
    return np.random.default_rng(0).random(picture.shape[:2]) >= known


def downsampled(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means of 4×4 blocks, and the part of the picture that whole blocks cover."""
    whole = picture[: len(picture) // 4 * 4, : picture.shape[1] // 4 * 4]
    return transform.downscale_local_mean(whole, (4, 4, 1)).round().astype(np.uint8), whole


def fit_unconstrained(
    network: nn.Sequential,
    picture: np.ndarray,
    missing: np.ndarray,
    *,
    steps: int,
    learning_rate: float,
    penalty: Callable[[Tensor], Tensor] | None = None,
) -> np.ndarray:
    """Fit a plain torch network to all known pixels, over [-1, 1]², and return its picture."""
    device = choose_device()
    axes = [torch.linspace(-1, 1, size, device=device) for size in missing.shape]
    points = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
    known = points[torch.from_numpy(~missing)]
    values = torch.from_numpy(picture[~missing] / 255 - 0.5).float().to(device)
    network.to(device)

    def loss(_: int) -> Tensor:
        error = (network(known) - values).square().mean()
        return error + penalty(2 * torch.rand_like(known) - 1) if penalty else error

    train(network, loss, steps=steps, learning_rate=learning_rate)
    return 255 * (network(points).detach().cpu().numpy() + 0.5)


def _fitted(picture: np.ndarray, shape: tuple[int, int] | None) -> np.ndarray:
    picture = np.atleast_3d(picture)[..., :3]
    if shape is not None:
        zoom = max(np.divide(shape, picture.shape[:2]))
        picture = transform.rescale(picture, zoom, channel_axis=-1, anti_aliasing=zoom < 1)
        top, left = np.subtract(picture.shape[:2], shape) // 2
        picture = picture[top : top + shape[0], left : left + shape[1]]
    return np.asarray(util.img_as_ubyte(picture))
