"""`lipreg phases`."""

import argparse
from typing import Any

from lipreg.cli.options import add_fit_options, add_point_units, fit_options


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("phases", help="register all phases of a 4DCT to a reference")
    add = parser.add_argument
    add("phases", nargs="+", help="the phases in the cycle's order, or one 4D image")
    add("-o", "--output", required=True, metavar="OUT", help="the output folder")
    add("--reference", type=int, default=0, help="its place in the list, from 0 (default: 0)")
    add("--masks", nargs="+", help="a mask for each phase (default: found in the CTs)")
    add("--contours", help="a label map of the reference, to carry to each phase")
    add("--points", help="points of the reference, to carry to each phase")
    add_point_units(parser)
    add_fit_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from lipreg.io.atomic import staged_folder
    from lipreg.io.images import read_volume, source_files, write_volume
    from lipreg.io.points import read_points, write_points
    from lipreg.io.tables import write_table
    from lipreg.phases import check_reference, read_series, register_phases
    from lipreg.registration.resample import check_overlap

    images, reference = read_series(arguments.phases, "phase"), arguments.reference
    check_reference(reference, len(images))
    stems, grid = [f"phase{phase:02}" for phase in range(len(images))], images[reference].grid
    names = [f"{stem}.safetensors" for stem in stems if stem != stems[reference]]
    if arguments.contours:
        contours = read_volume(arguments.contours, name="contours")
        check_overlap(contours.grid, grid, "the label map", "reference")
        names += [f"{stem}_contours.nii.gz" for stem in stems]
    if arguments.points:
        points = read_points(arguments.points, grid, units=arguments.point_units)
        names += [f"{stem}_points.csv" for stem in stems]
    sources = [*arguments.phases, *(arguments.masks or ()), arguments.contours, arguments.points]
    files = [path for source in sources for path in source_files(source)]

    with staged_folder(arguments.output, [*names, "phases.csv"], inputs=files) as stage:
        options = fit_options(arguments)
        cycle = register_phases(images, reference=reference, masks=arguments.masks, **options)
        for phase, result in cycle.results.items():
            result.save(stage / f"{stems[phase]}.safetensors")
        if arguments.contours:
            for phase, stem in enumerate(stems):
                carried = cycle.carry_volume(contours, phase, labels=True)
                write_volume(stage / f"{stem}_contours.nii.gz", carried)
        if arguments.points:
            for stem, positions in zip(stems, cycle.carry_points(points), strict=True):
                write_points(stage / f"{stem}_points.csv", positions)
        rows = [{"phase": phase, **result.summary} for phase, result in cycle.results.items()]
        flat = [{k: v for k, v in row.items() if not isinstance(v, list | dict)} for row in rows]
        write_table(stage / "phases.csv", flat)
    line = "phase {phase:2}: similarity {similarity_after:.2f}, strain {max_strain:.2f}"
    print(*(line.format(**row) for row in rows), f"written to {arguments.output}", sep="\n")
