"""lipreg as a MONAI transform, and converters for MONAI's displacement fields (ddf)."""

from collections.abc import Callable, Hashable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk
import torch

from lipreg.anatomy.kinds import default_fill
from lipreg.api.register import register
from lipreg.api.result import Result
from lipreg.cores import in_parallel, sharing_cores
from lipreg.errors import InputError, LipregError
from lipreg.fields.deformation import Deformation
from lipreg.fields.resample import resample
from lipreg.geometry import Grid, Volume, voxels_in
from lipreg.io.converters import (
    as_flow_field,
    as_sitk_transform,
    ddf_of,
    field_of,
    in_order,
    is_sealed,
    sealed,
)
from lipreg.io.extras import require
from lipreg.io.fields import read_field
from lipreg.io.images import ImageLike, read_volume, to_sitk
from lipreg.io.labels import looks_like_labels
from lipreg.io.stored import RAS_FLIP, as_numpy, check_finite, make_grid, ras_affine
from lipreg.io.streams import thin_slabs
from lipreg.registration.settings import Settings
from lipreg.registration.summary import scalars

require("monai", "monai")

from monai.config import KeysCollection  # noqa: E402
from monai.data import MetaTensor  # noqa: E402
from monai.transforms import MapTransform, Transform  # noqa: E402
from monai.transforms.lazy.functional import apply_pending  # noqa: E402
from monai.utils import ensure_tuple  # noqa: E402

if TYPE_CHECKING:
    from deepali.data import FlowField

__all__ = [
    "Register",
    "Registerd",
    "ddf_to_flow_field",
    "ddf_to_itk",
    "ddf_to_sitk_transform",
    "itk_to_ddf",
]

# In a ddf's metadata: the LPS affine from the fixed grid to the grid that its vectors point into.
PLACEMENT = "lipreg_placement"
WINDOW_MM = 4.0  # between the points by which the fitted region is followed


class Register(Transform):
    """Register two MetaTensors. The options are those of `lipreg.register`.

    A call returns `warped`, `ddf` and `moving`, such that `Warp()(moving, ddf)` is `warped`.
    """

    def __init__(self, **options: Any) -> None:
        Settings.of(**options)
        self.options = options

    @sharing_cores()
    def __call__(  # type: ignore[override]
        self,
        fixed: MetaTensor,
        moving: MetaTensor,
        fixed_mask: MetaTensor | None = None,
        moving_mask: MetaTensor | None = None,
        rigid: MetaTensor | None = None,
        fixed_labels: MetaTensor | None = None,
    ) -> dict[str, MetaTensor]:
        fixed, moving = _current(fixed, "the fixed image"), _current(moving, "the moving image")
        result = self.fit(fixed, moving, fixed_mask, moving_mask, rigid, fixed_labels)
        return _outputs(result, fixed, moving)

    @sharing_cores()
    def fit(
        self,
        fixed: MetaTensor,
        moving: MetaTensor,
        fixed_mask: MetaTensor | None = None,
        moving_mask: MetaTensor | None = None,
        rigid: MetaTensor | None = None,
        fixed_labels: MetaTensor | None = None,
    ) -> Result:
        """The registration itself, with its summary and its inverse."""
        given = {"fixed_mask": fixed_mask, "moving_mask": moving_mask}
        given |= {"rigid": rigid, "fixed_labels": fixed_labels}
        options: dict[str, Any] = self.options | {
            name: _volume(mask, f"the {name.replace('_', ' ')}")
            for name, mask in given.items()
            if mask is not None
        }
        # CUDA cannot start in a forked process.
        if torch.utils.data.get_worker_info() and options.get("device", "auto") == "auto":
            options["device"] = "cpu"
        images = _volume(fixed, "the fixed image"), _volume(moving, "the moving image")
        try:
            return register(*images, **options)
        except RuntimeError as error:
            # With a GPU present, torch bars gradients in a fork of a process that has taken any.
            if "fork" not in str(error) or isinstance(error, LipregError):
                raise
            raise InputError(
                "torch cannot fit in this forked worker: give the DataLoader "
                'multiprocessing_context="spawn"'
            ) from error


class Registerd(MapTransform):
    """Add the warped moving image and its ddf to a sample. docs/monai.md has the details.

    Args:
        fixed_mask_key, moving_mask_key, rigid_key, fixed_labels_key: see `lipreg.register`.
        warp_keys: further images in the moving image's space, each added as `warped_KEY`.
        label_keys: the same, for images that keep their values whatever they look like.
        summary_key: where to add the figures of the result's summary.
        allow_missing_keys: pass over masks and further images that a sample lacks.
        options: those of `lipreg.register`.
    """

    def __init__(
        self,
        fixed_key: Hashable = "fixed",
        moving_key: Hashable = "moving",
        *,
        fixed_mask_key: Hashable | None = None,
        moving_mask_key: Hashable | None = None,
        rigid_key: Hashable | None = None,
        fixed_labels_key: Hashable | None = None,
        warp_keys: KeysCollection = (),
        label_keys: KeysCollection = (),
        warped_key: str = "warped",
        ddf_key: str = "ddf",
        summary_key: str | None = None,
        allow_missing_keys: bool = False,
        **options: Any,
    ) -> None:
        self.inputs = (
            fixed_key,
            moving_key,
            fixed_mask_key,
            moving_mask_key,
            rigid_key,
            fixed_labels_key,
        )
        # For each further key, whether it holds labels, or None if that is left to be seen.
        self.further: dict[Hashable, bool | None] = dict.fromkeys(ensure_tuple(warp_keys))
        self.further |= dict.fromkeys(ensure_tuple(label_keys), True)
        self.warped_key, self.ddf_key, self.summary_key = warped_key, ddf_key, summary_key
        self.register = Register(**options)
        keys = [key for key in (*self.inputs, *self.further) if key is not None]
        super().__init__(keys, allow_missing_keys)

    @sharing_cores()
    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        fixed_key, moving_key, _, moving_mask_key, *_ = self.inputs
        further = {key: f"{self.warped_key}_{key}" for key in self.further if key in data}
        for key in (fixed_key, moving_key) if self.allow_missing_keys else self.keys:
            if key not in data:
                raise InputError(f"the sample has no key {key!r}, only {', '.join(map(str, data))}")
        for key in (self.warped_key, self.ddf_key, self.summary_key, *further.values()):
            if key in data:
                raise InputError(f"the sample already has {key!r}; give the output another key")
        images = {key: _current(data[key], repr(key)) for key in self.keys if key in data}
        fixed, moving, *masks = (images.get(key) for key in self.inputs)
        assert fixed is not None and moving is not None
        result = self.register.fit(fixed, moving, *masks)
        outputs = _outputs(result, fixed, moving)
        sample = {
            **data,
            **images,
            self.warped_key: outputs["warped"],
            self.ddf_key: outputs["ddf"],
        }
        for key, name in further.items():
            sample[name] = _carried(images[key], fixed, key, self.further[key], result.warp_volume)
        sample[moving_key] = outputs["moving"]
        grid = _grid(outputs["moving"], "the moving image")
        # What lay on the moving image's grid stays on one grid with it.
        if not grid.matches(result.moving_grid):

            def regrid(image: Volume, *, labels: bool, name: str) -> Volume:
                return resample(image, grid, labels=labels, fill=default_fill(image, labels))

            for key, labels in (self.further | {moving_mask_key: True}).items():
                if key in images and _grid(images[key], repr(key)).matches(result.moving_grid):
                    sample[key] = _carried(images[key], fixed, key, labels, regrid)
        if self.summary_key is not None:
            sample[self.summary_key] = scalars(result.summary)
        return sample


@sharing_cores()
def ddf_to_itk(ddf: MetaTensor, *, moving: MetaTensor | None = None) -> sitk.Image:
    """A (3, I, J, K) ddf as a vector image in LPS mm, which `sitk.WriteImage` saves for ITK.

    `moving` is the image that the ddf warps, for one that has lost the record of its grid.
    """
    return to_sitk(_field(ddf, moving))


@sharing_cores()
def ddf_to_sitk_transform(
    ddf: MetaTensor, *, moving: MetaTensor | None = None
) -> sitk.DisplacementFieldTransform:
    return as_sitk_transform(_field(ddf, moving))


@sharing_cores()
def ddf_to_flow_field(ddf: MetaTensor, *, moving: MetaTensor | None = None) -> "FlowField":
    return as_flow_field(_field(ddf, moving))


@sharing_cores()
def itk_to_ddf(field: ImageLike, *, like: MetaTensor | None = None) -> MetaTensor:
    """A displacement file or vector image as a ddf, on its own grid or on that of `like`."""
    vectors = read_field(field)
    if like is not None:
        like = _current(like, "like")
        grid = _grid(like, "like")
        if not vectors.grid.contains(grid.corners().mean(0)):
            raise InputError("the field does not cover the middle of the image given as like")
        vectors = Deformation(vectors).dense(grid)
    return _tensor(ddf_of(vectors, vectors.grid), vectors.grid, like)


def _outputs(result: Result, fixed: MetaTensor, moving: MetaTensor) -> dict[str, MetaTensor]:
    grid, image = result.fixed_grid, result.moving
    assert image is not None
    if image.grid.matches(grid):
        image = Volume(image.array, grid)
        placed: Any = moving if moving.dtype == torch.float32 else moving.float()
    else:
        # Air, whether the image is still in HU or has been scaled.
        air = max(float(image.array.min()), -1000.0)
        image = resample(image, _window(result), fill=air)
        placed = _image([image], fixed, moving)
    warped = resample(image, grid, result.deformation, fill=None)
    vectors = _ddf(result.deformation, grid, image.grid)
    ddf = _tensor(vectors if image.grid.matches(grid) else sealed(vectors), grid, fixed)
    ddf.meta[PLACEMENT] = torch.from_numpy(image.grid.affine @ np.linalg.inv(grid.affine))
    return {"warped": _image([warped], fixed, moving), "ddf": ddf, "moving": placed}


def _ddf(deformation: Deformation, grid: Grid, moving: Grid) -> np.ndarray:
    """`ddf_of` the dense field, computed slab by slab in the order in which MONAI holds it."""
    ddf = np.empty((3, *grid.shape[::-1]), np.float32)
    lattice = deformation.lattice.oriented(grid.direction[:, ::-1])
    nodes = np.empty((3, *lattice.grid.shape), np.float32)
    for component, out in zip(np.moveaxis(lattice.array, -1, 0), nodes, strict=True):
        in_order(component, out)
    turned = Deformation(Volume(np.moveaxis(nodes, 0, -1), lattice.grid), deformation.pose)

    def fill(columns: slice) -> None:
        # Indices count from the slab's first column on both grids.
        own, there = (
            g.subgrid((0, 0, columns.start), 1, (*g.shape[:2], columns.stop - columns.start))
            for g in (grid, moving)
        )
        vectors = turned.on(own.oriented(own.direction[:, ::-1]), dtype=torch.float64).float()
        ddf[:, columns] = ddf_of(Volume(vectors.numpy().T, own), there)

    in_parallel(fill, thin_slabs(ddf.shape[1:]))
    return ddf


def _window(result: Result) -> Grid:
    """The fixed grid, shifted and widened only as far as it takes to hold the moving region."""
    grid, region = result.fixed_grid, result.body or result.fixed_mask
    sparse = region.thinned(WINDOW_MM)
    step = voxels_in(WINDOW_MM, grid.spacing)
    reached = grid.to_index(
        result.deformation.forward(sparse.grid.to_world(np.argwhere(sparse.array)))
    )
    last = np.array(grid.shape) - 1
    low, high = np.floor(reached.min(0) - step), np.ceil(reached.max(0) + step)
    # Nothing is gained past the moving image's own extent.
    extent = grid.to_index(result.moving_grid.corners()).round()
    low, high = np.maximum(low, extent.min(0)), np.minimum(high, extent.max(0))
    start = np.minimum(low, np.maximum(high - last, 0))
    return grid.subgrid(start, np.maximum((high - low) / last, 1), grid.shape)


def _carried(
    tensor: MetaTensor,
    fixed: MetaTensor,
    key: Hashable,
    labels: bool | None,
    move: Callable[..., Volume],
) -> MetaTensor:
    """`move` on each channel of `tensor`. Labels keep the tensor's type."""
    channels = _channels(tensor, repr(key))
    labels = labels or all(map(looks_like_labels, channels))
    moved = _image([move(c, labels=labels, name=repr(key)) for c in channels], fixed, tensor)
    return moved.to(tensor.dtype) if labels else moved  # type: ignore[return-value]


def _current(tensor: Any, name: str) -> MetaTensor:
    """`tensor` with its lazy transforms done, which leave its voxels and its affine stale."""
    if not isinstance(tensor, MetaTensor):
        raise InputError(
            f"{name} must be a MetaTensor, whose affine gives the voxel size, "
            f"not {type(tensor).__name__}: load it with LoadImaged"
        )
    # `apply_pending` strips the operations from the tensor that it is given.
    return apply_pending(tensor.clone())[0] if tensor.pending_operations else tensor


def _grid(tensor: MetaTensor, name: str) -> Grid:
    affine = as_numpy(tensor.affine, name)
    if tensor.ndim not in (3, 4) or affine.shape != (4, 4):
        raise InputError(
            f"{name} must be one 3D image, as (I, J, K) or (C, I, J, K) with a 4×4 affine, not "
            f"{tuple(tensor.shape)} with {affine.shape}; split a batch with decollate_batch"
        )
    if tensor.ndim == 4 and tensor.shape[0] > tensor.shape[-1] <= 4:
        raise InputError(f"{name} has its channels last: add EnsureChannelFirstd")
    return make_grid(tensor.shape[-3:], affine if _is_lps(tensor) else RAS_FLIP @ affine, name)


def _is_lps(tensor: MetaTensor) -> bool:
    return bool(tensor.meta.get("space") == "LPS")


def _channels(tensor: MetaTensor, name: str) -> list[Volume]:
    grid = _grid(tensor, name)
    array = as_numpy(tensor.as_tensor(), name).reshape(-1, *tensor.shape[-3:])
    return [read_volume(Volume(in_order(c.T), grid), name=name) for c in array]


def _volume(tensor: MetaTensor, name: str) -> Volume:
    first, *others = _channels(_current(tensor, name), name)
    if others:
        raise InputError(f"{name} has {len(others) + 1} channels, and one is needed")
    return first


def _field(ddf: MetaTensor, moving: MetaTensor | None) -> Volume:
    ddf = _current(ddf, "the ddf")
    grid = _grid(ddf, "the ddf")
    if ddf.shape[:-3] != (3,):
        raise InputError(f"the ddf must have the shape (3, I, J, K), not {tuple(ddf.shape)}")
    vectors = as_numpy(ddf.as_tensor(), "the ddf")
    check_finite(vectors, "the ddf")
    if moving is not None:
        return field_of(vectors, grid, _grid(_current(moving, "moving"), "moving"))
    if PLACEMENT not in ddf.meta and is_sealed(vectors):
        raise InputError(
            "this ddf leads to a shifted grid, and has lost the metadata that say where: pass the "
            "moving image that came with it as moving="
        )
    placement = as_numpy(ddf.meta.get(PLACEMENT, np.eye(4)), "the ddf")
    return field_of(vectors, grid, Grid(grid.shape, placement @ grid.affine))


def _image(channels: list[Volume], fixed: MetaTensor, source: MetaTensor) -> MetaTensor:
    """Channels as a tensor that has a channel axis if `source` does, and is saved by its name."""
    array = np.empty((len(channels), *channels[0].grid.shape[::-1]), channels[0].array.dtype)
    for channel, out in zip(channels, array, strict=True):
        in_order(channel.array.T, out)
    tensor = _tensor(array if source.ndim == 4 else array[0], channels[0].grid, fixed)
    if "filename_or_obj" in source.meta:
        tensor.meta["filename_or_obj"] = source.meta["filename_or_obj"]
    return tensor


def _tensor(array: np.ndarray, grid: Grid, like: MetaTensor | None) -> MetaTensor:
    """`array` on `grid`, with the metadata, the frame and the device of `like`."""
    tensor, affine, meta = torch.from_numpy(np.ascontiguousarray(array)), ras_affine(grid), {}
    if like is not None:
        tensor, meta = tensor.to(like.device), deepcopy(like.meta)
        meta.pop(PLACEMENT, None)
        affine = RAS_FLIP @ affine if _is_lps(like) else affine
    return MetaTensor(tensor, meta=meta | {"affine": torch.from_numpy(affine)})
