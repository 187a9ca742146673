"""The two layers of a body: the organs inside the rib cage, and the wall that they slide along."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from lipreg.cores import both, in_parallel
from lipreg.fields.filters import blur, coarsened, resize, resize_volume
from lipreg.geometry import Grid, Volume
from lipreg.registration.default.comparisons import Layer
from lipreg.registration.default.lesions import own_lesions, pair_lesions
from lipreg.registration.default.refinement import Field, Level
from lipreg.registration.default.refiner import Refiner
from lipreg.registration.default.wall import (
    BY_LUNGS,
    Anatomical,
    anatomical_wall,
    corrected_wall,
    deeper_than,
    without_seam,
)
from lipreg.registration.default.wall_start import WallPoints, affine_part
from lipreg.registration.problem import Wall

# Contrast well below these parts of the range from air to blood is noise. Vessels are faint.
CAGE_FLOOR, TISSUE_FLOOR = 0.03, 0.07
# The lungs keep the field that their vessels gave them, and hand over to the organs in this blur.
HANDOVER_MM, HANDOVER_GAIN = 4.0, 3.0
# The organs' last levels stay this far inside the wall, which is known no better.
CLEARANCE_MM = 2.0
NODES_MM = 6.0  # of the field by which the wall is corrected


class LayerLevels(NamedTuple):
    networks: int  # how many of the stages run
    cage: list[Level]  # lungs and organs together
    wall_start: list[Level]  # run from each start
    wall: list[Level]
    organs: list[Level]  # heart and belly, once the lungs and the wall are known


class Inside(NamedTuple):
    """Fields of the rib cage's inside and of the lungs. A fit in masks has one field for both.

    If a `wall` is seen round them, it has its own.
    """

    organs: Field
    lungs: Field
    wall: tuple[Anatomical, Field] | None


def fit_inside(
    refiner: Refiner, start: Field, levels: LayerLevels, lung_levels: list[Level]
) -> Inside:
    problem = refiner.problem

    def in_cage() -> tuple[Field, Anatomical | None]:
        if not problem.is_whole:
            return start, None
        body = problem.bodies[0]
        # A lung that has filled still lies inside the ribs.
        lungs = (
            body.lungs.maximum(problem.lost_lung_on(body.grid)) if problem.unmatched else body.lungs
        )
        anatomy = anatomical_wall(replace(body, lungs=lungs))
        cage = anatomy.cage if anatomy else body.with_skin
        return refiner.layer(Layer(problem, cage, CAGE_FLOOR), start, levels.cage), anatomy

    def in_lungs() -> Field:
        lesions = pair_lesions(problem, organs)
        return refiner.lungs(organs, lung_levels, lesions.left_out() if lesions else None)

    organs, anatomy = both(in_cage, partial(own_lesions, problem))[0]
    if not anatomy:
        return Inside(organs, in_lungs(), None)
    outer, along = Refiner(problem), partial(affine_part, problem.bodies[0], organs)
    wall, lungs = both(
        partial(fit_wall, outer, anatomy.cage, along, levels.wall_start, levels.wall), in_lungs
    )
    refiner.tissues = outer.tissues
    refiner.losses += outer.losses
    return Inside(organs, lungs, (anatomy, wall))


def fit_layers(
    refiner: Refiner, inside: Inside, levels: LayerLevels, *, sliding: bool
) -> tuple[Volume, Wall | None]:
    """The field inside the rib cage, and the wall. With no wall, the field is the whole body's."""
    problem, lungs = refiner.problem, inside.lungs
    body, lattice = problem.bodies[0], problem.body_lattices()[0]
    sparse = coarsened(body.grid, NODES_MM)
    near_lungs = (HANDOVER_GAIN * blur(body.lungs, body.grid, HANDOVER_MM, body.grid)).clamp_(max=1)
    organs = _mixed(inside.organs, lungs, near_lungs, body.grid, sparse)

    def finished(mask: Tensor) -> Field:
        field, rest = organs, mask * (1 - near_lungs)
        if rest.any():
            layer = Layer(problem, rest, TISSUE_FLOOR)
            field = refiner.layer(layer, organs, levels.organs, held=body.lungs)
        return _mixed(field, lungs, near_lungs, body.grid, lattice)

    if not inside.wall:
        return finished(body.with_skin).volume(), None
    anatomy, wall = inside.wall
    depth = corrected_wall(problem, anatomy, organs, wall, BY_LUNGS)
    mm = resize_volume(depth, body.grid, problem.device)
    inner = finished(deeper_than(mm, CLEARANCE_MM))
    inner, outer = without_seam(inner, wall.on(lattice), depth)
    return inner.volume(), Wall(outer.volume(), depth, sliding)


def fit_wall(
    refiner: Refiner,
    cage: Tensor,
    along: Callable[[Grid], Field],
    first: list[Level],
    rest: list[Level],
) -> Field:
    """From the start that does best in the `first` levels. `along` moves with the organs."""
    problem = refiner.problem
    refiner.find_bone(cage)
    wall = problem.bodies[0].with_skin * (1 - cage)
    layer, points = Layer(problem, wall, TISSUE_FLOOR), WallPoints(problem, wall)

    def tried_from(start: Field) -> tuple[Field, list[list[float]]]:
        trial = Refiner(problem)
        return trial.layer(layer, start, first), trial.losses

    starts = points.starts(along(coarsened(layer.grid, first[0].spacing_mm)))
    tried = in_parallel(tried_from, starts)
    field, losses = min(tried, key=lambda attempt: points.miss(attempt[0]))
    refiner.losses += losses
    return refiner.layer(layer, field, rest)


def _mixed(field: Field, other: Field, share: Tensor, grid: Grid, onto: Grid) -> Field:
    weight = resize(share[None], grid, onto).clamp_(0, 1)
    return Field(field.on(onto).vectors.lerp_(other.on(onto).vectors, weight), onto)
