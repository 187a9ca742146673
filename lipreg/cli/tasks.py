"""`lipreg inpaint`, `lipreg upscale` and `lipreg sdf`."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from lipreg.errors import InputError

if TYPE_CHECKING:
    from lipreg.tasks import Restoration

# Flags that are passed on only when given, so that the defaults live with the tasks.
_SHARED: dict[str, tuple[type, str]] = {
    "layer": (str, "projected, spectral, bjorck or sll"),
    "allocation": (str, "uniform, all-first, linear, exponential or cosine"),
    "k_min": (float, "the last component's share in a falling allocation"),
    "width": (int, "units in a hidden layer"),
    "depth": (int, "linear layers"),
    "steps": (int, "training steps"),
    "batch": (int, "points in a step"),
    "learning_rate": (float, "Adam's peak rate"),
    "regulariser": (str, "features (of the penultimate layer) or tv (total variation)"),
    "weight": (float, "the regulariser's weight"),
    "seed": (int, "the seed of the weights and the batches"),
    "device": (str, "auto, cpu, cuda or cuda:N"),
}
_OPTIONS = (*_SHARED, "network", "budget", "refine", "activation", "cells", "progress")


def add_commands(commands: Any) -> None:
    inpaint = _image_command(commands, "inpaint", "fill missing pixels or voxels", _inpaint)
    inpaint.add_argument("--mask", required=True, help="like IMAGE; nonzero means missing")
    upscale = _image_command(commands, "upscale", "enlarge a picture, or thin slices", _upscale)
    upscale.add_argument(
        "--factor",
        type=_factor,
        default=4,
        help="for both axes of a picture or the coarsest of a volume (default 4), or X,Y[,Z]",
    )
    sdf = _command(commands, "sdf", "fit a signed distance field to a mesh or a mask", _sdf)
    sdf.add_argument("source", metavar="MESH_OR_MASK", help="OBJ, PLY, STL, OFF, or a volume")
    sdf.add_argument("-o", "--output", required=True, help="a folder for the field and its surface")
    sdf.add_argument("--activation", help="householder (default), maxmin, fullsort, relu, …")
    sdf.add_argument("--cells", type=int, help="marching cubes along the longest side")


def _command(
    commands: Any, name: str, summary: str, run: Callable[[argparse.Namespace], None]
) -> Any:
    parser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
    parser.set_defaults(run=run)
    parser.add_argument(
        "-q", "--quiet", dest="progress", action="store_false", help="no progress bar"
    )
    group = parser.add_argument_group("network and training")
    for option, (kind, text) in _SHARED.items():
        group.add_argument(f"--{option.replace('_', '-')}", type=kind, help=text)
    return parser


def _image_command(
    commands: Any, name: str, summary: str, run: Callable[[argparse.Namespace], None]
) -> Any:
    parser = _command(commands, name, summary, run)
    parser.add_argument("image", metavar="IMAGE", help="a picture, a volume or a DICOM folder")
    parser.add_argument("-o", "--output", required=True, help="PNG or TIFF; NIfTI, NRRD or MHA")
    parser.add_argument("--network", help="ffn (default), siren or gaussian")
    parser.add_argument(
        "--budget",
        type=_budget,
        help="K in values per pixel or mm, or band-limit (default), contrast, oracle or percentile",
    )
    parser.add_argument(
        "--no-refine", dest="refine", action="store_false", help="write the network's own values"
    )
    parser.add_argument("--field", help="also save the network, as a safetensors file")
    parser.add_argument("--truth", help="print PSNR and SSIM against this; the fit never sees it")
    parser.add_argument("--lpips", action="store_true", help="with --truth, print LPIPS too")
    return parser


def _budget(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text


def _factor(text: str) -> int | list[int]:
    try:
        factors = [int(part) for part in text.lower().replace("x", ",").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not whole numbers, as in 4 or 1,1,4"
        ) from None
    return factors if len(factors) > 1 else factors[0]


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {k: v for k, v in vars(arguments).items() if k in _OPTIONS and v is not None}


def _inpaint(arguments: argparse.Namespace) -> None:
    from lipreg.tasks import inpaint

    _restore(arguments, inpaint, arguments.mask)


def _upscale(arguments: argparse.Namespace) -> None:
    from lipreg.tasks import upscale

    _restore(arguments, upscale, arguments.factor)


def _restore(
    arguments: argparse.Namespace, task: Callable[..., "Restoration"], operand: object
) -> None:
    from lipreg.io.atomic import staged_file
    from lipreg.io.images import image_suffix, source_files
    from lipreg.io.paths import as_path
    from lipreg.io.pictures import picture_suffix
    from lipreg.tasks.metrics import compare, lpips_network
    from lipreg.tasks.raster import read_raster

    # Whatever can be refused is refused before the fit.
    image = read_raster(arguments.image, "image")
    truth = arguments.truth and read_raster(arguments.truth, "truth")
    if image.grid:
        image_suffix(arguments.output)
    else:
        picture_suffix(arguments.output, image.array)
    if arguments.lpips and not truth:
        raise InputError("--lpips needs --truth")
    if arguments.lpips:
        lpips_network()
    targets = [arguments.output, *([arguments.field] if arguments.field else [])]
    if len({as_path(target).resolve() for target in targets}) < len(targets):
        raise InputError("--field and --output name the same file")
    inputs = [file for s in (arguments.image, operand, arguments.truth) for file in source_files(s)]

    with ExitStack() as stack:
        staged = [stack.enter_context(staged_file(target, inputs=inputs)) for target in targets]
        result = task(image.image, operand, **_options(arguments))
        result.save(staged[0])
        if arguments.field:
            result.field.save(staged[1])
    unit = "mm" if image.grid else "pixel"
    print(f"wrote {arguments.output}; the network's budget was {result.budget:.4g} per {unit}")
    if truth:
        for name, score in compare(result.image, truth.image, lpips=arguments.lpips).items():
            print(f"{name.upper()} {score:.4g}")


def _sdf(arguments: argparse.Namespace) -> None:
    from lipreg.io.atomic import staged_folder
    from lipreg.io.images import source_files
    from lipreg.tasks.distance import FILES, sdf

    with staged_folder(arguments.output, FILES, inputs=source_files(arguments.source)) as stage:
        shape = sdf(arguments.source, **_options(arguments))
        shape.save(stage)
    print(f"wrote {', '.join(FILES)} in {arguments.output}")
    share = shape.chamfer / shape.diagonal
    print(f"Chamfer distance {shape.chamfer:.4g}, {share:.3%} of the diagonal")
    print(f"empirical constant {shape.empirical_constant:.4f}, bound {shape.field.bound:.4f}")
