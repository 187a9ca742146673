"""Sum doses over phases or fractions on one reference, with each structure's DVH."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk

from lipreg.anatomy.dose import Histogram
from lipreg.api.imported import EVERYWHERE, open_transform
from lipreg.api.phase_files import saved_cycle
from lipreg.api.phases import Cycle, listed
from lipreg.api.result import Result
from lipreg.api.structures import PROBES, check_lies_on, uncertainty_among
from lipreg.api.target import dose_transform
from lipreg.cores import in_parallel, sharing_cores
from lipreg.errors import InputError
from lipreg.fields.resample import check_overlap, resample
from lipreg.geometry import Grid, Volume, scattered
from lipreg.io.dicom.derived import NATURE, write_dose
from lipreg.io.dicom.objects import check_reference
from lipreg.io.dicom.series import Series
from lipreg.io.folders import owned_folder
from lipreg.io.images import (
    ImageLike,
    read_structures,
    read_volume,
    read_with_series,
    source_files,
    to_sitk,
    write_volume,
)
from lipreg.io.paths import PathLike
from lipreg.io.sources import dicom_source, read_reference
from lipreg.io.structures import HALF, Structure
from lipreg.io.tables import write_table
from lipreg.report.charts import ticks
from lipreg.report.dose import dose_pages

type Transform = Result | PathLike | None

IMAGE, RTDOSE = "dose.nii.gz", "dose.dcm"
FIGURES = ("dvh.csv", "dvh.svg", "dvh.html", "structures.csv")
DVH_STEPS = 200  # between two ticks of the dose's axis


@dataclass(frozen=True, eq=False, repr=False)
class Accumulation:
    """`table` has a row of figures for each of the `structures`, in the doses' `unit`."""

    total: Volume
    weights: list[float]
    unit: str
    table: list[dict[str, Any]]
    structures: list[tuple[Structure, Histogram]]
    reference: Series | None  # if the sum can be an RTDOSE
    sources: list[Series]
    how: str
    input_files: list[PathLike]

    def dose(self) -> sitk.Image:
        return to_sitk(self.total)

    def dvh(self) -> dict[str, np.ndarray]:
        """Doses under "dose", and by name the percentage of each structure that gets them."""
        peak = max((histogram.most for _, histogram in self.structures), default=0.0)
        marks = ticks(min(float(self.total.array.min()), 0), peak)
        doses = np.linspace(marks[0], marks[-1], (len(marks) - 1) * DVH_STEPS + 1).round(9)
        rows = zip(self.table, self.structures, strict=True)
        return {"dose": doses} | {row["structure"]: h.percent_at(doses) for row, (_, h) in rows}

    @sharing_cores()
    def save(self, folder: PathLike) -> list[str]:
        """Write the files of `lipreg accumulate`, and return their names."""
        names = [*(FIGURES if self.table else ()), *([RTDOSE] if self.reference else ()), IMAGE]
        with owned_folder(folder, names, "dose", inputs=self.input_files) as stage:
            write_volume(stage / IMAGE, self.total)
            if self.reference:
                write_dose(stage / RTDOSE, self.total, self.reference, self.sources, self.how)
            if self.table:
                (_, doses), *columns = self.dvh().items()
                curves = [
                    (n, s.colour, c)
                    for (n, c), (s, _) in zip(columns, self.structures, strict=True)
                ]
                pages = dose_pages(doses, curves, self.table, self.unit, self.weights)
                for name, page in zip(FIGURES[1:3], pages, strict=True):
                    (stage / name).write_text(page, "utf-8", errors="replace")
                rows = (
                    {"dose": dose} | {name: round(float(c[n]), 4) for name, c in columns}
                    for n, dose in enumerate(doses.tolist())
                )
                write_table(stage / FIGURES[0], rows)
                write_table(stage / FIGURES[-1], self.table)
        return names


@sharing_cores()
def accumulate(
    doses: Sequence[ImageLike] | ImageLike,
    transforms: Sequence[Transform] | Cycle | Transform = None,
    *,
    weights: Sequence[float] | None = None,
    like: ImageLike | None = None,
    structures: ImageLike | None = None,
    prescription: float | None = None,
) -> Accumulation:
    """Carry each dose to the reference, which is every transform's fixed image, and add them up.

    Args:
        doses: RTDOSE files, folders with a file a beam, or images. A cycle may have just one.
        transforms: one for each dose, with None for a dose that lies on the reference already.
            Or a cycle, or the output folder of `lipreg phases`.
        weights: one for each dose. By default 1, or for a cycle equal shares of 1.
        like: the reference, whose grid the sum gets. An RTDOSE needs it as DICOM.
        structures: an RTSTRUCT, SEG or label map of the reference, for the DVHs.
        prescription: the prescribed dose, for V95%, V100% and V107%.
    """
    sources, results, files, is_cycle = _paired(listed(doses), transforms)
    shares = _weights(weights, len(sources), is_cycle)
    if prescription is not None and not 0 < prescription < np.inf:
        raise InputError(f"the prescription must be a positive dose, not {prescription}")
    fitted = [result for result in results if result]
    reference = (
        read_reference(like, "reference image") if dicom_source(like, "reference image") else None
    )
    grid = reference.grid if reference else _grid(like, fitted, sources[0])
    for one in fitted:
        one.check_reference(grid, "fixed", "the reference image")
    found = []
    if structures is not None:
        given = read_structures(structures, "structure set", grid)
        if not (found := given.solids):
            raise InputError("the structure set holds no closed contour")
        check_lies_on(given, grid, "the structure set", "reference")
        for one in fitted:
            one.check_drawn_on(given.provenance, "fixed", "the structure set")

    total, series, grids = np.zeros(grid.shape, np.float32), [], []
    for number, (source, result, share) in enumerate(zip(sources, results, shares, strict=True), 1):
        name = f"dose {number}"
        if number == 1 or source is not sources[number - 2]:  # a cycle may have just one
            dose, own = _read_dose(source, name)
        if result:
            result.check_drawn_on(dose.grid.provenance, "moving", name)
            carried = result.warp_volume(dose, grid=grid, fill=0.0, name=name)
        else:
            check_overlap(dose.grid, grid, name, "reference")
            carried = resample(dose, grid)
        total += np.multiply(carried.array, share, out=carried.array)
        series += [own] if own else []
        grids.append(dose.grid)

    natures = {
        tuple(str(header.get(tag)) for tag in NATURE) for s in series for header in s.headers
    }
    if len(natures) > 1:
        kinds = " and ".join(sorted(map("/".join, natures)))
        raise InputError(f"the doses cannot be added, as their units and types are {kinds}")
    unit = "relative" if natures and natures.pop()[0] == "RELATIVE" else "Gy"
    if reference and len(series) == len(sources):
        check_reference(reference)
    else:
        reference = None
    summed = Volume(total, grid)

    def measured(structure: Structure) -> tuple[Histogram, dict[str, Any]] | None:
        volume = structure.shares()
        if not len(points := scattered(Volume(volume.array > HALF, volume.grid))[:PROBES]):
            return None
        histogram = Histogram.of(summed, volume)
        is_own = structure.name != "dose" and sum(s.name == structure.name for s in found) == 1
        return histogram, (
            {"structure": structure.name if is_own else f"{structure.name} ({structure.number})"}
            | histogram.figures(prescription, in_gray=unit == "Gy")
            | _coverage(points, grid, results, grids)
        )

    kept = [(s, *pair) for s, pair in zip(found, in_parallel(measured, found), strict=True) if pair]
    table, histograms = [row for *_, row in kept], [(s, histogram) for s, histogram, _ in kept]
    files += [file for source in (*sources, like, structures) for file in source_files(source)]
    files += [file for one in (*series, reference) if one for file in one.files]
    how = dose_transform(fitted)
    return Accumulation(summed, shares, unit, table, histograms, reference, series, how, files)


def _paired(
    doses: list[Any], transforms: Any
) -> tuple[list[Any], list[Result | None], list[PathLike], bool]:
    """Each term's dose and transform, the files behind the latter, and if they are a cycle."""
    if not doses:
        raise InputError("there is no dose to accumulate")
    given = listed(transforms) or [None] * len(doses)
    if cycle := saved_cycle(given[0]) if len(given) == 1 else None:
        given, doses = cycle, doses * len(cycle) if len(doses) == 1 else doses
    if len(given) != len(doses):
        raise InputError(
            f"there are {len(doses)} doses but {len(given)} {'phases' if cycle else 'transforms'}; "
            "a dose that lies on the reference takes None (none) for its transform"
        )
    opened = [(None, []) if one is None else open_transform(one) for one in given]
    results = [result for result, _ in opened]
    return doses, results, [file for _, files in opened for file in files], bool(cycle)


def _weights(weights: Sequence[float] | None, count: int, is_cycle: bool) -> list[float]:
    if weights is None:
        return [1 / count if is_cycle else 1.0] * count
    values = np.ravel(weights)
    if len(values) != count:
        raise InputError(f"there are {count} doses but {len(values)} weights")
    if values.dtype.kind not in "uif" or not (np.isfinite(values) & (values >= 0)).all():
        raise InputError("the weights must be numbers, 0 or more")
    return values.astype(float).tolist()


def _grid(like: ImageLike | None, fitted: list[Result], first: ImageLike) -> Grid:
    if like is not None:
        return read_volume(like, name="reference image").grid
    grid = fitted[0].fixed_grid if fitted else _read_dose(first, "dose 1")[0].grid
    if grid.matches(EVERYWHERE):
        raise InputError("this registration does not tell the reference's grid: give like (--like)")
    return grid


def _read_dose(source: ImageLike, name: str) -> tuple[Volume, Series | None]:
    dose, series = read_with_series(source, name, dose=True)
    if (series and series.modality != "RTDOSE") or (not series and dose.array.min() < 0):
        raise InputError(f"{name} is no dose: it is a scan, or has negative values")
    return dose, series


def _coverage(
    points: np.ndarray, grid: Grid, results: list[Result | None], grids: list[Grid]
) -> dict[str, float | None]:
    """How far a structure's figures can be trusted, from (N, 3) points in it."""
    covered, errors = grid.contains(points), []
    for result, own in zip(results, grids, strict=True):
        covered &= own.contains(result.deformation.forward(points) if result else points)
        if result and (found := uncertainty_among(result, points)):
            errors.append(found["mean"])
    return {
        "outside_dose_percent": float(100 * np.mean(~covered)),
        "uncertainty_mm": max(errors, default=None),
    }
