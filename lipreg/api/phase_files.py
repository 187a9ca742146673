"""The output folder of `lipreg phases`."""

import os
from pathlib import Path
from typing import Any

from lipreg.api.outputs import REPORT
from lipreg.api.phases import (
    Cycle,
    Phases,
    check_drawn_on_reference,
    listed,
    read_cycle,
    register_phases,
)
from lipreg.api.structures import label_map_of
from lipreg.api.tracks import Track
from lipreg.cores import sharing_cores
from lipreg.errors import InputError
from lipreg.geometry import Grid, Volume
from lipreg.io.dicom.objects import check_reference
from lipreg.io.dicom.rtstruct import write_rtstruct
from lipreg.io.dicom.series import Series
from lipreg.io.folders import owned_folder
from lipreg.io.images import ImageLike, read_volume, source_files, write_volume
from lipreg.io.paths import PathLike, as_path
from lipreg.io.point_files import write_points
from lipreg.io.points import PointsLike, read_marked
from lipreg.io.sources import dicom_structures
from lipreg.io.structures import StructureSet
from lipreg.io.tables import read_table, write_table
from lipreg.registration.summary import scalars

TABLE, PATHS, ITV = "phases.csv", "paths.csv", "itv"


@sharing_cores()
def write_cycle(
    phases: Phases,
    output: PathLike,
    *,
    reference: int,
    masks: Phases | None,
    contours: ImageLike | None,
    points: PointsLike | None,
    point_units: str | None,
    **options: Any,
) -> Cycle:
    """`register_phases`, with the files of `lipreg phases`. All input is checked before a fit."""
    scans = read_cycle(phases, reference)
    images, headers = [image for image, _ in scans], [series for _, series in scans if series]
    stems, grid = [f"phase{phase:02}" for phase in range(len(images))], images[reference].grid
    names = [f"{stem}.safetensors" for stem in stems if stem != stems[reference]]
    if contours is not None:
        found, labels = _read_contours(contours, grid)
        check_drawn_on_reference(found, [image.grid for image in images], reference)
        if not found.solids:
            raise InputError("the contours hold no closed contour")
        series = headers if not labels and len(headers) == len(images) else []
        for one in series:
            check_reference(one)
        for suffix in (".nii.gz", ".dcm") if series else (".nii.gz",):
            names += [f"{stem}_contours{suffix}" for stem in stems] + [ITV + suffix]
        names.append(PATHS)
    if points is not None:
        positions, notes = read_marked(points, grid, point_units, "points")
        names += [f"{stem}_points.csv" for stem in stems]
    sources = [*listed(phases), *listed(masks), contours, points]
    sources += [options.get(name) for name in ("rigid", "fixed_labels", "initial")]
    files = [path for source in sources for path in source_files(source)]

    with owned_folder(output, [*names, REPORT, TABLE], "registration", inputs=files) as stage:
        cycle = register_phases(images, reference=reference, masks=masks, **options)
        for phase, result in cycle.results.items():
            result.save(stage / f"{stems[phase]}.safetensors")
        cycle.save_report(stage / REPORT, tracks := [] if contours is None else cycle.tracks(found))
        if contours is not None:
            _write_tracks(stage, stems, tracks, series, cycle)
            for phase, stem in enumerate(stems):
                if labels:
                    carried = cycle.carry_volume(labels, phase, labels=True)
                else:
                    own = [track.phases[phase] for track in tracks]
                    carried = label_map_of(own, images[phase].grid)
                write_volume(stage / f"{stem}_contours.nii.gz", carried)
        if points is not None:
            for stem, moved in zip(stems, cycle.carry_points(positions), strict=True):
                write_points(stage / f"{stem}_points.csv", moved, notes=notes)
        rows = [{"phase": k, **scalars(result.summary)} for k, result in cycle.results.items()]
        write_table(stage / TABLE, rows)
    return cycle


def saved_cycle(source: Any) -> list[Any] | None:
    """The transform of each phase of a cycle or its folder, with None for the reference."""
    if isinstance(source, Cycle):
        return [source.results.get(phase) for phase in range(len(source))]
    if not isinstance(source, str | os.PathLike) or not (as_path(source) / TABLE).is_file():
        return None
    fitted = [row["phase"] for row in read_table(as_path(source) / TABLE, required=["phase"])]
    phases = [phase if str(phase) in fitted else None for phase in range(len(fitted) + 1)]
    if phases.count(None) != 1:
        raise InputError(f"{as_path(source) / TABLE} is not as `lipreg phases` wrote it")
    return [None if k is None else as_path(source) / f"phase{k:02}.safetensors" for k in phases]


def _read_contours(contours: ImageLike, grid: Grid) -> tuple[StructureSet, Volume | None]:
    """The structures, and the label map if they come from one."""
    if found := dicom_structures(contours, "contours", grid):
        return found, None
    labels = read_volume(contours, name="contours")
    return StructureSet.of(labels, "the contours"), labels


def _write_tracks(
    stage: Path, stems: list[str], tracks: list[Track], series: list[Series], cycle: Cycle
) -> None:
    write_table(stage / PATHS, [row for track in tracks for row in track.rows()])
    swept = [track.swept() for track in tracks if any(s.shape for s in track.phases)]
    write_volume(stage / f"{ITV}.nii.gz", label_map_of(swept, tracks[0].grid))
    for phase, reference in enumerate(series):
        own = [track.phases[phase] for track in tracks]
        write_rtstruct(stage / f"{stems[phase]}_contours.dcm", own, reference, "carried contours")
    if series:
        write_rtstruct(stage / f"{ITV}.dcm", swept, series[cycle.reference], "envelopes")
