"""What a registration returns, whatever its method."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import SimpleITK as sitk
import torch
from numpy.typing import ArrayLike

from lipreg.anatomy.kinds import default_fill
from lipreg.api.reach import Reach
from lipreg.cores import sharing_cores
from lipreg.errors import InputError, RegistrationError, check_choice
from lipreg.fields.certificate import Exempt
from lipreg.fields.deformation import Deformation, Motion
from lipreg.fields.inverse import Inverse, inverse_points
from lipreg.fields.metrics import dense_determinant
from lipreg.fields.resample import check_overlap, resample, resampling
from lipreg.fields.rigid import nearest_matrix
from lipreg.fields.sampling import CPU, rows_of, values_at
from lipreg.fields.spreading import spread
from lipreg.geometry import Box, Grid, Provenance, Volume, bounding_box
from lipreg.io.atomic import staged_file
from lipreg.io.converters import as_flow_field, as_sitk_transform
from lipreg.io.images import ImageLike, read_volume, to_sitk
from lipreg.io.labels import looks_like_labels
from lipreg.io.paths import PathLike, as_path
from lipreg.io.sources import dicom_structures
from lipreg.io.stored import check_frame
from lipreg.io.streams import Stream
from lipreg.io.structures import StructureSet
from lipreg.io.transforms import SavedTransform, read_transform, write_transform
from lipreg.registration.methods import LINEAR
from lipreg.registration.record import Record
from lipreg.report.pair import notebook_view, report_page

if TYPE_CHECKING:
    from deepali.data import FlowField

OTHER_SIDE = {"fixed": "moving", "moving": "fixed"}
STEPS_PER_MM = 64


@dataclass(frozen=True, eq=False, repr=False)
class Result(Record):
    """A transform from the fixed image's space to the moving image's: x -> x + u(x), in LPS mm."""

    @sharing_cores()
    def to_moving(self, points: ArrayLike) -> np.ndarray:
        """Where (N, 3) points of the fixed image lie in the moving image."""
        return self.deformation.forward(self._in_reach(points, "fixed"))

    @sharing_cores()
    def to_fixed(self, points: ArrayLike) -> np.ndarray:
        """Where (N, 3) points of the moving image lie in the fixed image."""
        return inverse_points(self.deformation, self._in_reach(points, "moving"))

    def grid_of(self, side: str) -> Grid:
        check_choice("space", side, OTHER_SIDE)
        return self.fixed_grid if side == "fixed" else self.moving_grid

    @sharing_cores()
    def warp(
        self,
        image: ImageLike,
        *,
        to: str = "fixed",
        like: ImageLike | None = None,
        labels: bool | None = None,
        fill: float | None = None,
    ) -> sitk.Image:
        """An image of one space, on any grid, carried to the other.

        Args:
            to: "fixed" for an image in the moving image's space, or "moving" for the reverse.
            like: an image in the space `to`, whose grid the result gets in place of that image's.
            labels: whether to keep the values and their type, rather than interpolate linearly
                to float32. By default, label maps are recognised.
            fill: the value where the image has no data. By default air for CT, and otherwise 0.
        """
        self.grid_of(to)
        grid = None if like is None else read_volume(like, name="reference image").grid
        side = OTHER_SIDE[to]
        volume, is_drawn = read_carried(
            image,
            self.grid_of(side),
            lambda found: self.check_drawn_on(found.provenance, side, "the structure set"),
        )
        labels = labels is not False if is_drawn else labels
        return to_sitk(self.warp_volume(volume, to=to, grid=grid, labels=labels, fill=fill))

    @sharing_cores()
    def warp_volume(
        self,
        image: Volume,
        *,
        to: str = "fixed",
        grid: Grid | None = None,
        labels: bool | None = False,
        fill: float | None = None,
        name: str = "the image",
    ) -> Volume:
        """`warp`, without the conversions to and from SimpleITK."""
        return self.warping(image, to=to, grid=grid, labels=labels, fill=fill, name=name).volume()

    def warping(
        self,
        image: Volume,
        *,
        to: str = "fixed",
        grid: Grid | None = None,
        labels: bool | None = False,
        fill: float | None = None,
        name: str = "the image",
    ) -> Stream:
        """`warp_volume`, slab by slab."""
        grid = grid or self.grid_of(to)
        check_overlap(grid, self.grid_of(to), "the reference image", to)
        check_overlap(image.grid, self.grid_of(OTHER_SIDE[to]), name, OTHER_SIDE[to])
        labels = looks_like_labels(image) if labels is None else labels
        self.check_reach(image, OTHER_SIDE[to], name, labels=labels)
        if fill is None:
            fill = default_fill(image, labels)
        elif labels and image.array.dtype.kind in "ui":
            limits = np.iinfo(image.array.dtype)
            if not (limits.min <= fill <= limits.max and fill == round(fill)):
                raise InputError(f"labels of type {limits.dtype} cannot be filled with {fill}")
        # A dose or a tumour lands in a small part of the grid.
        is_sparse = labels and fill == 0 and image.array.any()
        box = self._landing(
            image.grid.crop(bounding_box(image)) if is_sparse else image.grid, to, grid
        )
        inner = grid.crop(box)
        stream = resampling(image, inner, self.pull(to, inner), labels=labels, fill=fill)
        return (
            replace(stream, grid=grid)
            if inner.shape == grid.shape
            else stream.within(grid, box, fill)
        )

    def _landing(self, source: Grid, to: str, grid: Grid) -> Box:
        """A box of `grid` outside which no voxel can fetch its value from `source`."""
        wider = source.subgrid((-1, -1, -1), 1, np.add(source.shape, 2))
        points = self.deformation.round_image(wider.corners(), inverse=to == "fixed")
        return grid.box_round(grid.covering(points) if np.isfinite(points).all() else grid, 1)

    def pull(self, to: str, grid: Grid) -> Motion:
        """The motion that fetches values for a grid in the space `to`."""
        return self.deformation if to == "fixed" else Inverse(self.deformation, grid)

    def check_reach(self, image: Volume, side: str, name: str, *, labels: bool) -> None:
        """Refuse an image of one side whose content lies where the transform does not hold."""
        if reach := self._reaches.get(side):
            reach.check_image(image, name, labels=labels)

    def check_drawn_on(self, found: Provenance, side: str, name: str) -> None:
        """Refuse what belongs to another scan than the `side` image. Phases share their frame."""
        own, other = (self.grid_of(s).provenance for s in (side, OTHER_SIDE[side]))
        if (found.series and found.series == other.series != own.series) or (
            found.frame and found.frame == other.frame != own.frame and own.frame
        ):
            raise InputError(
                f"{name} belongs to the {OTHER_SIDE[side]} image, by its FrameOfReferenceUID or "
                f"its series, and should belong to the {side} one"
            )
        check_frame(found, self.grid_of(side), name, side)

    def check_reference(self, grid: Grid, side: str, name: str) -> None:
        """The same for the series to which a DICOM output will refer."""
        self.check_drawn_on(grid.provenance, side, name)
        check_overlap(grid, self.grid_of(side), name, side)
        own, other = (self.grid_of(s).oriented(grid.direction) for s in (side, OTHER_SIDE[side]))
        if grid.matches(other) and not grid.matches(own):
            raise InputError(
                f"{name} is on the {OTHER_SIDE[side]} image's grid, not the {side} one's"
            )

    @sharing_cores()
    def displacement_field(self) -> sitk.Image:
        """u on the fixed grid, as float32 vectors in LPS mm, pre-alignment included."""
        return to_sitk(self.deformation.dense(self.fixed_grid))

    @sharing_cores()
    def sitk_transform(self) -> sitk.DisplacementFieldTransform:
        """The field as a transform, for `sitk.Resample(moving, fixed, transform)`."""
        return as_sitk_transform(self.deformation.dense(self.fixed_grid))

    @sharing_cores()
    def flow_field(self) -> "FlowField":
        """The field for deepali, with vectors in world axes."""
        return as_flow_field(self.deformation.dense(self.fixed_grid))

    @sharing_cores()
    def jacobian_determinant(self) -> sitk.Image:
        """det J on the fixed grid: the volume in the moving image of a unit of fixed tissue."""
        return to_sitk(dense_determinant(self.deformation, self.fixed_grid))

    @sharing_cores()
    def slip_layer(self) -> sitk.Image:
        """1 on the fixed grid where the organs slide along the wall, with no budget."""
        return to_sitk(Volume(self.slip_on(self.fixed_grid).view(np.uint8), self.fixed_grid))

    @sharing_cores()
    def tissues(self) -> sitk.Image:
        """On the fixed grid, the "number" in `summary["tissues"]` of each voxel's tissue, or 0."""
        if self.tissue_labels is None:
            raise InputError(
                "this transform has no budgets by tissue: register by the default method"
            )
        return to_sitk(resample(self.tissue_labels, self.fixed_grid, labels=True))

    @sharing_cores()
    def uncertainty(self) -> sitk.Image:
        """The error to expect at each voxel of the fixed image, in mm."""
        return to_sitk(self.uncertainty_on(self.fixed_grid).volume())

    def uncertainty_on(self, grid: Grid) -> Stream:
        """`uncertainty` on a grid with the fixed image's axes, in steps that compress well."""
        coarse = self.check_uncertainty().oriented(grid.direction)
        errors = Volume(coarse.array[..., None], coarse.grid)

        def slab(rows: slice) -> np.ndarray:
            (values,) = spread(errors, rows_of(grid, rows), CPU, torch.float32)
            return values.mul_(STEPS_PER_MM).round_().div_(STEPS_PER_MM).numpy()

        return Stream(grid, [slab])

    @sharing_cores()
    def uncertainty_at(self, points: ArrayLike) -> np.ndarray:
        """The error to expect for each of (N, 3) points of the fixed image, in mm."""
        return values_at(self.check_uncertainty(), _as_points(points))[:, 0].astype(float)

    @sharing_cores()
    def matrix(self) -> np.ndarray:
        """Of a rigid or affine result: the 4 × 4 matrix from fixed to moving points, in LPS mm."""
        if self.summary["method"] not in LINEAR:
            raise InputError(
                'this transform is not a matrix: only method "rigid" and "affine" give one'
            )
        return nearest_matrix(self.deformation, self.fixed_grid.corners())

    @sharing_cores()
    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `lipreg.load`."""
        masks, turn = (self.fixed_mask, self.moving_mask), self.exempt.turn if self.exempt else None
        saved = SavedTransform(
            self.deformation.lattice,
            *masks,
            self.summary,
            self.losses,
            self.body,
            turn,
            self.slip_cells,
            self.deformation.pose,
            self.expected_errors,
            self.tissue_labels,
            self.fingerprints,
        )
        with staged_file(path, inputs=self.input_files) as stage:
            write_transform(stage, saved)

    @sharing_cores()
    def save_report(self, path: PathLike) -> None:
        """Write the report, one HTML file that opens offline."""
        with staged_file(path, inputs=self.input_files) as stage:
            stage.write_text(report_page(self), "utf-8", errors="replace")

    def check_uncertainty(self) -> Volume:
        """The coarse map of expected errors, or an `InputError` if there is none."""
        if self.expected_errors is None:
            raise InputError("this transform was saved without its uncertainty: register again")
        return self.expected_errors

    def _in_reach(self, points: ArrayLike, side: str) -> np.ndarray:
        array = _as_points(points)
        if reach := self._reaches.get(side):
            reach.check_points(array)
        return array

    @cached_property
    def _reaches(self) -> dict[str, Reach]:
        """For each side, if only the lungs were fitted."""
        # Format version 1 does not say whether its masks were lungs, so it can only warn.
        strict = "fitted" in self.summary
        if self.summary.get("fitted", self.summary.get("region")) != "lungs":
            return {}
        return {
            "fixed": Reach(self.fixed_mask, strict=strict),
            "moving": Reach(self.moving_mask, strict=strict),
        }

    @sharing_cores()
    def _repr_html_(self) -> str:
        return notebook_view(self)

    def __repr__(self) -> str:
        words = (self.summary.get(key) for key in ("method", "status", "warning"))
        return f"<lipreg.Result: {', '.join(str(word) for word in words if word)}>"


def load(path: PathLike) -> Result:
    """Open a transform that `Result.save` wrote, or the output folder of `lipreg register`."""
    saved = read_transform(transform_file(path))
    masks = saved.fixed_mask, saved.moving_mask
    exempt = None if saved.turn is None else Exempt(saved.turn, saved.slip_layer)
    return Result(
        Deformation(saved.lattice, saved.pose),
        *masks,
        saved.summary,
        saved.losses,
        body=saved.body,
        exempt=exempt,
        expected_errors=saved.uncertainty,
        tissue_labels=saved.tissues,
        fingerprints=saved.fingerprints,
    )


def read_carried(
    image: ImageLike, space: Grid, check: Callable[[StructureSet], None]
) -> tuple[Volume, bool]:
    """An image, or the label map of an RTSTRUCT or SEG that passes the `check`, and which it is."""
    if found := dicom_structures(image, "image", space):
        check(found)
        return found.label_map(space, "the structure set"), True
    return read_volume(image), False


def transform_file(path: PathLike) -> PathLike:
    return as_path(path) / "transform.safetensors" if path and as_path(path).is_dir() else path


def open_successful(transform: Result | PathLike) -> tuple[Result, list[PathLike]]:
    """A result that did not fail, and the files behind it, which no output may replace."""
    if isinstance(transform, Result):
        result, files = transform, list[PathLike](transform.input_files)
    elif isinstance(transform, str | os.PathLike):
        result, files = load(transform), [transform_file(transform)]
    else:
        raise InputError(f"a transform must be a Result or a path, not {type(transform).__name__}")
    if result.summary["status"] != "ok":
        raise RegistrationError(f"this registration failed: {result.summary['reason']}", result)
    return result, files


def _as_points(points: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(points, np.float64)
    except (TypeError, ValueError):
        raise InputError("points must be an (N, 3) array of LPS millimetres") from None
    if array.ndim != 2 or array.shape[1] != 3:
        raise InputError(f"points must be an (N, 3) array of LPS millimetres, not {array.shape}")
    if not np.isfinite(array).all():
        raise InputError("points must be finite, but some are NaN or infinite")
    return array
