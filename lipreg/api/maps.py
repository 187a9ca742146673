"""Ventilation, strain and parametric response maps of a result, with a table by region."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from lipreg.anatomy import function
from lipreg.anatomy.hounsfield import check_offset, hounsfield_offset, offset_by_air
from lipreg.anatomy.morphology import dilate
from lipreg.anatomy.view import padding
from lipreg.api.lung_regions import regions_of
from lipreg.api.own_scans import own_scans
from lipreg.api.result import OTHER_SIDE, Result, open_successful, transform_file
from lipreg.cores import both, in_parallel, sharing_cores
from lipreg.errors import InputError, check_choice
from lipreg.fields.metrics import dense_determinant
from lipreg.fields.resample import resample
from lipreg.geometry import Box, Grid, Volume, bounding_box, voxels_in
from lipreg.io.folders import owned_folder
from lipreg.io.images import (
    ImageLike,
    read_volumes,
    source_files,
    to_sitk,
    write_volume,
)
from lipreg.io.paths import PathLike, as_path
from lipreg.io.streams import Stream
from lipreg.io.tables import write_table
from lipreg.io.transforms import read_transform
from lipreg.registration.lungs import find_lungs
from lipreg.report.maps import maps_page

DIFFERENCE_MM = 2.0  # how far beyond the slip layer a central difference still feels it
NO_DATA = 3  # beyond the levels of lucency
TABLE, PAGE = "regions.csv", "maps.html"


@dataclass(frozen=True, eq=False, repr=False)
class Maps:
    """`maps[name]` is an image on the fixed grid, 0 outside the regions. `table` has their rows."""

    volumes: dict[str, Volume]  # in the `box` of the fixed grid
    box: Box
    table: list[dict[str, Any]]
    input_files: list[PathLike]
    inside: Volume
    backdrop: tuple[Volume, float] | None  # a CT, and what it holds over HU
    lattice: Volume  # of the transform

    @sharing_cores()
    def __getitem__(self, name: str) -> sitk.Image:
        return to_sitk(self._whole(name).volume())

    @sharing_cores()
    def save(self, folder: PathLike) -> None:
        """Write each map as NAME.nii.gz, the table as regions.csv, and pictures as maps.html."""
        there = as_path(transform_file(as_path(folder)))
        lattice = read_transform(there).lattice if there.is_file() else self.lattice
        if not np.array_equal(lattice.array, self.lattice.array):
            raise InputError(f"{folder} holds another registration; choose another folder")
        with owned_folder(folder, self.names(), "maps", inputs=self.input_files) as stage:
            self.write(stage)

    def names(self, *, images: bool = True) -> list[str]:
        return [*(f"{name}.nii.gz" for name in self.volumes if images), PAGE, TABLE]

    @sharing_cores()
    def write(self, stage: Path, *, images: bool = True) -> None:
        """`save`, into a staging folder."""

        def write_page() -> None:
            page = maps_page(self.volumes, self.table, self.inside, self.backdrop)
            (stage / PAGE).write_text(page, "utf-8", errors="replace")

        def write_map(name: str) -> None:
            write_volume(stage / f"{name}.nii.gz", self._whole(name))

        both(write_page, lambda: in_parallel(write_map, self.volumes if images else ()))
        write_table(stage / TABLE, self.table)

    def _whole(self, name: str) -> Stream:
        return Stream.of(self.volumes[name]).within(self.inside.grid, self.box, 0)


@sharing_cores()
def maps(
    result: Result | PathLike,
    *,
    fixed: ImageLike | None = None,
    moving: ImageLike | None = None,
    labels: ImageLike | None = None,
    inhale: str = "auto",
    hu_offset: float | None = None,
) -> Maps:
    """The maps of a result or a saved transform, for the lungs, each lung, and each of `labels`.

    The density and parametric response maps need both CTs. A fresh result has them, and a loaded
    one takes them as `fixed` and `moving`. `inhale` is "fixed", "moving", or "auto" for the
    image in which the lungs are larger. `hu_offset` is what was added to CTs that are not in HU.
    """
    check_choice("inhale", inhale, ("auto", "fixed", "moving"))
    check_offset(hu_offset)
    result, files = open_successful(result)
    files += [path for source in (fixed, moving, labels) for path in source_files(source)]
    sources = {"fixed": fixed, "moving": moving}
    given = read_volumes({side: source for side, source in sources.items() if source is not None})
    kept = {"fixed": result.fixed, "moving": result.moving}
    scans = {side: scan for side, scan in kept.items() if scan} | own_scans(result, given)
    if len(scans) == 1:
        raise InputError("the density maps need both the fixed and the moving image")
    found = in_parallel(lambda side: _Ct.of(scans[side], result, side, hu_offset), scans)
    cts = {side: ct for side, ct in zip(scans, found, strict=True) if ct}
    if given and len(cts) < 2:
        raise InputError("the density maps need two CTs in Hounsfield units")
    grid = result.fixed_grid
    whole, regions = regions_of(grid, _lungs(result, scans.get("fixed"), labels), labels)
    if "fixed" in cts:
        whole = Volume(whole.array > cts["fixed"].missing, grid)
    box = bounding_box(whole, 2 * grid.spacing.max())
    inside = whole.crop(box)

    change, stretches = both(
        lambda: _change_in(result, box),
        lambda: function.principal_stretches(result.deformation, inside.grid),
    )
    if inhale == "auto":
        inhale = "fixed" if _mean_change(result, change, box) < 1 else "moving"
    if (change[inside.array] <= 0).any():
        raise InputError("this field folds inside the regions, where volume change has no meaning")

    def mechanics() -> dict[str, np.ndarray]:
        strains = list(np.moveaxis(np.subtract(stretches, 1, out=stretches), -1, 0))
        steps = voxels_in(DIFFERENCE_MM, inside.grid.spacing)
        function.mend_slip([change, *strains], inside, dilate(result.slip_on(inside.grid), steps))
        gain = _gain(change.clip(1e-6), inhale)
        return {"ventilation": gain} | {f"strain_{n}": own for n, own in enumerate(strains, 1)}

    measured, backdrop = inside.array, None
    if len(cts) == 2:
        arrays, density_maps = both(
            mechanics, lambda: _density_maps(result, cts, inside, box, inhale)
        )
        densities, measured = density_maps
        arrays |= densities
        backdrop = cts["fixed"].image, cts["fixed"].offset
    else:
        arrays = mechanics()

    outside = ~inside.array
    for array in arrays.values():
        array[outside] = 0
    volumes = {name: Volume(array, inside.grid) for name, array in arrays.items()}
    columns = {**arrays, "change": change, "measured": measured}
    columns = {name: array[inside.array] for name, array in columns.items()}
    table = []
    for name, label, source, values in regions:
        if len(voxels := np.flatnonzero(np.isin(source[box][inside.array], values))):
            own = {key: column[voxels] for key, column in columns.items()}
            table.append(
                {"region": name, "label": label, "inhale": inhale} | _row(own, inhale, grid)
            )
    return Maps(volumes, box, table, files, whole, backdrop, result.deformation.lattice)


def _change_in(result: Result, box: Box) -> np.ndarray:
    """det J in a box of the fixed grid, whose neighbours take part in the differences."""
    grid = result.fixed_grid
    near = grid.box_round(grid.crop(box), 1)
    return dense_determinant(result.deformation, grid.crop(near)).array[_part(box, near)]


def _mean_change(result: Result, change: np.ndarray, box: Box) -> float:
    """Over the transform's own mask. `change` is det J in the box, which may not hold it."""
    mask = result.fixed_mask.array
    if np.count_nonzero(mask[box]) < np.count_nonzero(mask):
        change = _change_in(result, box := bounding_box(result.fixed_mask))
    return float(change[mask[box]].mean())


def _part(box: Box, outer: Box) -> Box:
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
    )


class _Ct(NamedTuple):
    image: Volume
    offset: float
    missing: np.ndarray

    @classmethod
    def of(cls, image: Volume, result: Result, side: str, stated: float | None) -> "_Ct | None":
        if (offset := hounsfield_offset(image)) is None:
            return None
        if (missing := padding(image, offset)) is None:
            missing = np.broadcast_to(False, image.grid.shape)
        if offset:
            mask = result.fixed_mask if side == "fixed" else result.moving_mask
            outside = image.array[::2][~(mask.array[::2] | missing[::2])]
            if (offset := stated or offset_by_air(outside)) is None:
                raise InputError(
                    f"the {side} image is stored with an offset, and its air does not tell HU + "
                    "1000 from HU + 1024, which can double fSAD: give hu_offset (--hu-offset)"
                )
        return cls(image, offset, missing)


def _density_maps(
    result: Result, cts: dict[str, _Ct], inside: Volume, box: Box, inhale: str
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The maps in a box of the fixed grid, and where both scans have data."""
    hu, levels = {}, {}
    for side, (image, offset, missing) in cts.items():
        level = function.lucency(image.array, offset, is_inhale=side == inhale)
        # The filter reaches one voxel.
        level[dilate(missing, np.ones(3, int)) if missing.any() else missing] = NO_DATA
        # Each scan is filtered as it was taken, so the nearest voxel is the one to compare.
        values, levels[side] = (
            array[box]
            if side == "fixed"
            else resample(
                Volume(array, image.grid),
                inside.grid,
                result.deformation,
                labels=True,
                fill=NO_DATA,
            ).array
            for array in (image.array, level)
        )
        hu[side] = np.subtract(values, offset, dtype=np.float32)
    measured = inside.array & (np.maximum(*levels.values()) < NO_DATA)
    exhale = OTHER_SIDE[inhale]
    density = function.density_ventilation(hu[inhale], hu[exhale], Volume(measured, inside.grid))
    classes = function.parametric_response(levels[inhale] * measured, levels[exhale] * measured)
    return {
        "ventilation_density": np.multiply(density, measured, out=density),
        "prm": classes,
    }, measured


def _gain(change: Any, inhale: str) -> Any:
    """(V_inhale - V_exhale) / V_exhale, from V_moving / V_fixed."""
    return (1 / change if inhale == "fixed" else change) - 1


def _lungs(result: Result, fixed: Volume | None, labels: ImageLike | None) -> Volume | None:
    """With `labels`, the lungs only help to name them."""
    summary = result.summary
    in_body = summary.get("fitted") == "body"
    is_body = not summary.get("has_lungs", True) if in_body else summary.get("region") == "body"
    if not is_body:
        return result.fixed_mask
    if labels is not None:
        return None
    if fixed is None:
        raise InputError("this transform's mask is the body: give the images or a label map")
    return find_lungs(fixed, name="fixed image")


def _row(columns: dict[str, np.ndarray], inhale: str, grid: Grid) -> dict[str, float | None]:
    """From the values at a region's voxels."""

    def mean(values: np.ndarray) -> float | None:
        return float(values.mean(dtype=np.float64)) if len(values) else None

    change = float(columns["change"].mean(dtype=np.float64))
    ml = {"fixed": len(columns["change"]) * grid.voxel_volume / 1000}
    ml["moving"] = ml["fixed"] * change
    row = {
        "fixed_ml": ml["fixed"],
        "moving_ml": ml["moving"],
        "inhale_ml": ml[inhale],
        "exhale_ml": ml[OTHER_SIDE[inhale]],
        "ventilation": _gain(change, inhale),
        **{name: mean(values) for name, values in columns.items() if "strain" in name},
    }
    if "prm" in columns:
        row["ventilation_density"] = mean(columns["ventilation_density"][columns["measured"]])
        # The classes are counted at exhale, where each voxel of an inhale has det J for its volume.
        weights = columns["change"] if inhale == "fixed" else None
        counts = np.bincount(columns["prm"], weights, len(function.PRM_CLASSES) + 1)
        for code, name in function.PRM_CLASSES.items():
            share = float(100 * counts[code] / counts[1:].sum()) if counts[1:].any() else None
            row[f"prm_{name}_percent"] = share
        row["prm_counted_percent"] = float(100 * counts[1:].sum() / counts.sum())
    return row
