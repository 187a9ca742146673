"""Each structure of the fixed image against its partner in the moving one, as TG-132 asks."""

from collections import Counter
from typing import Any

import numpy as np

from lipreg.api.result import Result
from lipreg.api.structures import check_lies_on, uncertainty_among
from lipreg.cores import in_parallel, sharing_cores
from lipreg.errors import InputError
from lipreg.fields.agreement import Patch, dice, surface_distances
from lipreg.fields.deformation import Deformation
from lipreg.fields.figures import outside_tolerance
from lipreg.fields.metrics import dense_determinant
from lipreg.fields.regions import Carrier, shares_on
from lipreg.fields.resample import mask_on
from lipreg.fields.sampling import CPU
from lipreg.geometry import Grid, Volume, bounding_box, scattered
from lipreg.io.images import ImageLike, read_structures
from lipreg.io.stored import check_frame
from lipreg.io.structures import HALF, Structure, StructureSet, millilitres, plain_name
from lipreg.nn import full_precision
from lipreg.report.structures import Comparison

FIGURES = (
    *("dice_before", "dice", "mean_surface_mm", "p95_surface_mm", "det_j_min", "det_j_max"),
    *("volume_change", "drawn_volume_change", "uncertainty_mm", "uncertainty_p95_mm"),
)
MARGIN_MM = 60.0  # of a grid round the structures, where the image's is not known
_NOTHING = Patch((slice(0, 1),) * 3, np.zeros((1, 1, 1), bool))

type Partners = dict[int | str, tuple[Structure | None, Structure | None]]


def read_pair(
    sources: dict[str, ImageLike], images: dict[str, Grid], result: Result | None
) -> tuple[StructureSet, StructureSet]:
    """The fixed and the moving set, checked against what is known of their images."""
    sets = []
    for side, source in sources.items():
        name = f"{side} label map"
        sets.append(found := read_structures(source, name, images.get(side)))
        if result:
            result.check_drawn_on(found.provenance, side, f"the {name}")
        if side == "fixed" and found.grid and side in images:  # it brings its own grid
            check_frame(found.provenance, images[side], f"the {name}", side)
        elif side in images:
            check_lies_on(found, images[side], f"the {name}", side)
    fixed, moving = sets
    return fixed, moving


def paired(fixed: StructureSet, moving: StructureSet) -> Partners:
    """By name, or by number if either is a label map, which has no names."""
    by_number = bool(fixed.grid or moving.grid)
    # "Lung-GTV" and "Lung_GTV" are one name, unless a set has both.
    counts = Counter(plain_name(s.name) for s in fixed.solids) | Counter(
        plain_name(s.name) for s in moving.solids
    )

    def key_of(structure: Structure) -> int | str:
        plain = plain_name(structure.name)
        return structure.number if by_number else plain if counts[plain] == 1 else structure.name

    sides: list[dict[Any, Structure]] = []
    for side, found in (("fixed", fixed), ("moving", moving)):
        sides.append({key_of(s): s for s in found.solids})
        if not found.solids or len(sides[-1]) < len(found.solids):
            problem = "two structures of one name" if found.solids else "no closed contour"
            raise InputError(f"the {side} structure set has {problem}")
    first, second = sides
    if len(first) == len(second) == 1 and not (fixed.grid and moving.grid):
        second = dict(zip(first, second.values(), strict=True))
    if not first.keys() & second.keys():
        raise InputError(
            f"the label maps share no label: the fixed one starts at {min(first)!r}, and the "
            f"moving one at {min(second)!r}"
        )
    keys = sorted(first | second) if by_number else first | second
    return {
        key if by_number else (first.get(key) or second[key]).name: (
            first.get(key),
            second.get(key),
        )
        for key in keys
    }


def compare(
    fixed: StructureSet,
    moving: StructureSet,
    deformation: Deformation,
    defined: Volume,
    image: Grid | None,
    result: Result | None,
) -> dict[int | str, Comparison]:
    """`defined` is where the field holds, and `image` the fixed image's grid."""
    partners = paired(fixed, moving)
    if (grid := fixed.grid or image) is None:
        own = fixed.own_grid()
        margins = np.ceil(MARGIN_MM / own.spacing)
        grid = own.subgrid(-margins, 1, own.shape + 2 * margins)
    grid = grid.oriented(deformation.lattice.grid.direction)
    carriers = {"before": Carrier(None, grid), "carried": Carrier(deformation, grid)}

    @full_precision(CPU)
    def compared(own_structure: Structure | None, partner: Structure | None) -> Comparison:
        patches = dict.fromkeys(("fixed", *carriers), _NOTHING)
        figures: dict[str, Any] = dict.fromkeys(FIGURES)
        if own_structure:
            box, shares = shares_on(own_structure, grid)
            patches["fixed"] = _tight(Patch(box, shares > HALF), grid)
        if partner:
            source = partner.shares()
            for name, carrier in carriers.items():
                patches[name] = _tight(Patch(*carrier.mask(source) or _NOTHING), grid)
        masks = {
            name: Volume(patch.mask, grid.crop(patch.box))
            for name, patch in patches.items()
            if patch is not _NOTHING
        }
        structure = own_structure or partner
        assert structure
        if "fixed" in masks:
            _check_defined(masks["fixed"], defined, structure.name)
        # A label that one map lacks has failed to agree, but a set may just hold other structures.
        if (own_structure and partner) or (fixed.grid and moving.grid):
            figures["dice_before"] = dice(patches["fixed"], patches["before"])
            figures["dice"] = dice(patches["fixed"], patches["carried"])
        if own_structure and partner and (ml := millilitres(own_structure.shares())):
            figures["drawn_volume_change"] = millilitres(source) / ml - 1
        if {"fixed", "carried"} <= masks.keys():
            distances = surface_distances(patches["fixed"], patches["carried"], grid)
            figures["mean_surface_mm"], figures["p95_surface_mm"] = distances
        if mask := masks.get("fixed") or masks.get("carried"):
            figures |= _field_figures(mask, grid, deformation, result)
        figures["outside_tolerance"] = outside_tolerance(figures)
        return Comparison(structure.name, structure.colour, figures, masks)

    found = in_parallel(lambda pair: compared(*pair), partners.values())
    return dict(zip(partners, found, strict=True))


@sharing_cores()
def compare_under(
    result: Result, fixed: StructureSet, moving: StructureSet
) -> dict[int | str, Comparison]:
    grid = result.fixed_grid
    result.check_drawn_on(fixed.provenance, "fixed", "the fixed structure set")
    result.check_drawn_on(moving.provenance, "moving", "the moving structure set")
    everywhere = Volume(np.broadcast_to(True, grid.shape), grid)
    return compare(fixed, moving, result.deformation, everywhere, grid, result)


def _tight(patch: Patch, grid: Grid) -> Patch:
    if not patch.mask.any():
        return _NOTHING
    inner = bounding_box(Volume(patch.mask, grid.crop(patch.box)))
    box = tuple(
        slice(b.start + a.start, b.start + a.stop) for a, b in zip(inner, patch.box, strict=True)
    )
    return Patch(box, patch.mask[inner].copy())


def _check_defined(mask: Volume, defined: Volume, name: str) -> None:
    if defined.array.all() and defined.grid.contains(mask.grid.corners()).all():
        return
    if count := np.count_nonzero(mask.array > mask_on(defined, mask.grid).array):
        raise InputError(
            f"{count:,} voxels of the fixed labels lie outside the field, in {name!r}; it may be "
            "cropped or lie on the moving image, or the label maps may be swapped"
        )


def _field_figures(
    mask: Volume, grid: Grid, deformation: Deformation, result: Result | None
) -> dict[str, float]:
    near = grid.crop(grid.box_round(mask.grid, 1))
    det = dense_determinant(deformation, near).array[mask_on(mask, near).array]
    figures = {
        "det_j_min": float(det.min()),
        "det_j_max": float(det.max()),
        "volume_change": float(det.mean(dtype=np.float64)) - 1,
    }
    if result and (errors := uncertainty_among(result, scattered(mask))):
        figures |= {"uncertainty_mm": errors["mean"], "uncertainty_p95_mm": errors["p95"]}
    return figures
