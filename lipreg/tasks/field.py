"""A fitted network in the user's units, and its file."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lipreg.cores import in_parallel, sharing_cores
from lipreg.errors import InputError
from lipreg.io.atomic import staged_file
from lipreg.io.paths import PathLike, existing_path
from lipreg.io.stored import damaged
from lipreg.nn import LipschitzNetwork, empirical_constant, fitting, lipschitz_bound

FORMAT_VERSION = "1"
_CHUNK = 4096


@dataclass(frozen=True, eq=False)
class Field:
    """x -> `offset` + `scale` network((x - centre) / length), fitted inside `box`.

    `box` is (2, D), the lowest and the highest corner. All axes share one length, half of its
    longest side, so a slope means the same in every direction. `design` holds the arguments of
    the `LipschitzNetwork`.
    """

    network: LipschitzNetwork
    design: dict[str, Any]
    box: np.ndarray
    offset: np.ndarray
    scale: float

    @sharing_cores()
    def __call__(self, points: ArrayLike) -> np.ndarray:
        """(..., C) values at (..., D) points."""
        points, axes = np.asarray(points, float), self.box.shape[1]
        if points.shape[-1:] != (axes,):
            raise InputError(f"this field takes points of shape (..., {axes}), not {points.shape}")
        chunks = self.normalised(points).reshape(-1, axes).split(_CHUNK)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            values = torch.cat(in_parallel(self.network, chunks)).cpu().numpy()
        return (values * self.scale + self.offset).reshape(*points.shape[:-1], len(self.offset))

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @cached_property
    def length(self) -> float:
        return half_length(self.box)

    @property
    @sharing_cores()
    def bound(self) -> float:
        """The proven Lipschitz bound, in units of value per unit of position."""
        return lipschitz_bound(self.network) * self.scale / self.length

    @sharing_cores()
    def empirical_constant(self) -> float:
        """The steepest slope that a search of the box finds, in the units of `bound`."""
        low, high = self.box
        starts = np.random.default_rng(0).uniform(low, high, (1024, len(low)))
        with fitting(self.device):
            slope = empirical_constant(self.network, self.normalised(starts))
        return slope * self.scale / self.length

    def normalised(self, points: np.ndarray) -> Tensor:
        """(..., D) points as the network's inputs."""
        inputs = (points - self.box.mean(0)) / self.length
        return torch.as_tensor(inputs, dtype=torch.float32, device=self.device)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file that `load_field` reads."""
        arrays = {key: value for key, value in self.design.items() if isinstance(value, Tensor)}
        header = {
            "design": {key: value for key, value in self.design.items() if key not in arrays},
            "box": self.box.tolist(),
            "offset": self.offset.tolist(),
            "scale": self.scale,
        }
        tensors = {f"design.{key}": value for key, value in arrays.items()}
        tensors |= self.network.state_dict()
        copies = {key: value.cpu().contiguous().clone() for key, value in tensors.items()}
        metadata = {"lipreg_field": FORMAT_VERSION, "header": json.dumps(header)}
        with staged_file(path) as staged:
            safetensors.torch.save_file(copies, staged, metadata)


def half_length(box: np.ndarray) -> float:
    return float(np.ptp(box, axis=0).max() / 2)


@sharing_cores()
def load_field(path: PathLike) -> Field:
    """Read what `Field.save` wrote, onto the CPU."""
    path = existing_path(path, "field")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata(), file.keys()
            weights = {name: file.get_tensor(name) for name in names}
        if (version := metadata["lipreg_field"]) != FORMAT_VERSION:
            raise InputError(f"field {path} has format version {version}: upgrade lipreg")
        header = json.loads(metadata["header"])
        design = header["design"] | {
            name.removeprefix("design."): weights.pop(name)
            for name in names
            if name.startswith("design.")
        }
        _check_size(design, weights)
        network = LipschitzNetwork(**design, generator=torch.Generator())
        network.load_state_dict(weights)
        box, offset = np.array(header["box"], float), np.array(header["offset"], float)
        return Field(network, design, box, offset, float(header["scale"]))
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, OSError, RuntimeError, TypeError, ValueError):
        raise damaged(f"field {path}", "lipreg field") from None


def _check_size(design: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Refuse to build a network far larger than the weights that the file holds."""
    width, depth = design["width"], design["depth"]
    needed = width * (design["inputs"] + design["outputs"] + width * (depth - 2))
    if depth > len(weights) or needed > 2 * sum(weight.numel() for weight in weights.values()):
        raise ValueError
