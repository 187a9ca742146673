"""`lipreg register` and `lipreg demo`."""

import argparse
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lipreg.cli.options import PARTS, add_fit_options, add_parts, add_point_units, fit_options
from lipreg.cli.transform import describe_structures
from lipreg.errors import InputError, RegistrationError
from lipreg.io.paths import as_path
from lipreg.registration.summary import doubts

_INPUTS = ("fixed", "moving", "fixed_mask", "moving_mask", "fixed_points", "moving_points")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "register", help="register two CTs, or two MR scans of one sequence"
    )
    parser.add_argument(
        "fixed", help="the image whose grid the outputs get: a file or DICOM folder"
    )
    parser.add_argument("moving", help="the image to align with it")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the output folder")
    for side in ("fixed", "moving"):
        parser.add_argument(
            f"--{side}-mask", help="nonzero in the lungs (default: found in the CT)"
        )
        parser.add_argument(f"--{side}-points", help="landmarks, used only to report the error")
        parser.add_argument(
            f"--{side}-contours", help="an RTSTRUCT, SEG or label map, used only for the report"
        )
    add_parts(parser, "fixed image")
    add_point_units(parser)
    add_fit_options(parser)
    parser.set_defaults(run=_register)

    parser = commands.add_parser("demo", help="register a synthetic breathing thorax")
    parser.add_argument("-o", "--output", metavar="OUT", help="also write the outputs here")
    add_fit_options(parser)
    parser.set_defaults(run=_demo)


def _register(arguments: argparse.Namespace) -> None:
    inputs = {name: getattr(arguments, name) for name in (*_INPUTS, *PARTS)}
    contours = {side: getattr(arguments, f"{side}_contours") for side in ("fixed", "moving")}
    if (arguments.fixed_contours is None) != (arguments.moving_contours is None):
        raise InputError("fixed and moving contours must be given together")
    _run(
        inputs,
        arguments.output,
        contours if arguments.fixed_contours else {},
        point_units=arguments.point_units,
        **fit_options(arguments),
    )


def _demo(arguments: argparse.Namespace) -> None:
    from lipreg.phantom import breathing_phantom

    print("Registering a synthetic thorax with known motion, inhale to exhale.")
    phantom = breathing_phantom()
    inputs = {name: getattr(phantom, name) for name in _INPUTS if not name.endswith("mask")}
    _run(inputs, arguments.output, {}, **fit_options(arguments))


def _run(
    inputs: dict[str, Any], output: str | None, contours: dict[str, Any], **options: Any
) -> None:
    from lipreg.api.comparison import compare_under, paired, read_pair
    from lipreg.api.outputs import ALL_OUTPUTS, write_outputs
    from lipreg.api.register import register
    from lipreg.io.images import read_volumes
    from lipreg.report.pair import report_page
    from lipreg.report.structures import structures_page

    if output is None:
        print(describe(register(**inputs, **options).summary))
        return
    sources = [*inputs.values(), *contours.values(), options.get("initial")]
    found: dict[int | str, Any] = {}

    def with_structures(result: Any) -> str:
        return structures_page(list(found.values()), result, result.fixed)

    with output_folder(output, ALL_OUTPUTS, sources) as stage:
        if contours:  # a fault in them shows before the fit
            scans = read_volumes({side: inputs[side] for side in contours})
            sets = read_pair(contours, {side: scan.grid for side, scan in scans.items()}, None)
            paired(*sets)
            inputs = inputs | scans
        result = register(**inputs, **options)
        if contours:
            found |= compare_under(result, *sets)
        write_outputs(result, stage, page=with_structures if contours else report_page)
    print(
        describe(result.summary),
        *describe_structures({k: c.figures for k, c in found.items()}),
        sep="\n",
    )
    print_outputs(output)


@contextmanager
def output_folder(output: str, names: Iterable[str], sources: Iterable[Any]) -> Iterator[Path]:
    """Yield a stage for a fit's files. If the fit fails, its report is written in their place."""
    from lipreg.api.outputs import clear_failure
    from lipreg.io.folders import owned_folder
    from lipreg.io.images import source_files

    folder, files = as_path(output), [path for source in sources for path in source_files(source)]
    with owned_folder(folder, names, "registration", inputs=files) as stage:
        try:
            yield stage
        except RegistrationError as error:
            raise _reported(error, folder) from None
    clear_failure(folder)


def print_outputs(output: str) -> None:
    from lipreg.api.outputs import REPORT

    print(f"written to   {output}")
    print(f"look at      {as_path(output) / REPORT}")


def _reported(error: RegistrationError, folder: Path) -> RegistrationError:
    """Write the failed fit's report, and return an error that says where it is."""
    from lipreg.api.outputs import ALL_OUTPUTS, write_failure

    if error.result is None:
        return error
    try:
        message = f"{error}; see {write_failure(error.result, folder)}"
    except (InputError, OSError) as obstacle:
        message = f"{error}; no report was written: {obstacle}"
    if any((folder / name).exists() for name in ALL_OUTPUTS):
        message += f" (the results in {folder} itself are from an earlier run)"
    return RegistrationError(message, error.result)


def describe(summary: Mapping[str, Any]) -> str:
    lines = [
        "status       {status}, in {seconds:.1f} s on the {device}",
        "similarity   {similarity_before:.2f} before, {similarity_after:.2f} after",
        "uncertainty  {uncertainty_mm:.1f} mm on average; doubtful: "
        + ", ".join(f"{name} {share:.0%}" for name, share in summary["doubtful_shares"].items()),
        "strain       {max_strain:.3f} at most (proven bound {proven_bound:.3f}, budget {budget:g})"
        + (", held to the limits" if summary["budget_limited"] else ""),
    ]
    lines += [
        "  {name:<10} {proven_strain:.3f} proven, budget {budget:g}, in {ml:.0f} ml".format(
            name=name, **tissue
        )
        for name, tissue in summary["tissues"].items()
        if tissue["ml"]
    ]
    lines.append(
        "det J        {det_j_min:.2f} to {det_j_max:.2f}; "
        + (
            "proven never to fold"
            if summary["fold_free"]
            else "{folding_ratio:.2%} of the mask folds"
        )
    )
    if summary["fitted"] != "body":
        lines.append("fitted       in the {fitted} only; do not use the field outside them")
    elif "residual_hu_after" in summary:
        lines.append(
            "tissue       {residual_hu_before:.0f} HU apart before, {residual_hu_after:.0f} after"
        )
    if summary.get("slip_layer_ml"):
        lines.append("slip         up to {max_slip_mm:.0f} mm, in {slip_layer_ml:.0f} ml")
    if "tre" in summary:
        lines.append(
            "TRE          {tre_before:.2f} mm before, {tre:.2f} mm after "
            "({tre_snapped:.2f} snapped)"
        )
    if summary["turn_degrees"] >= 5:
        lines.append("turn         {turn_degrees:.0f}°")
    lines += [f"WARNING      {doubt.sign}" for doubt in doubts(summary)]
    return "\n".join(lines).format(**summary)
