"""Run levels of the refinement, one after another."""

import numpy as np
from torch import Tensor

from lipreg.cores import in_parallel
from lipreg.fields.filters import blur, coarsened, resize
from lipreg.fields.rigid import nearest_turn
from lipreg.fields.sampling import Sampler
from lipreg.registration.default.comparisons import Layer, in_lungs
from lipreg.registration.default.refinement import Comparison, Field, Level, refine
from lipreg.registration.default.restraint import Restraint
from lipreg.registration.problem import Problem
from lipreg.registration.tissues import with_bone

# A blur of less than this share of a voxel shows the voxels, and not the anatomy.
LEAST_BLUR_VOXELS, LEAST_BODY_BLUR_VOXELS = 0.4, 0.5
ANCHOR = 0.03  # the stiffness that holds a node, about twice what the images give one


class Refiner:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.tissues = problem, problem.tissues
        self.losses: list[list[float]] = []

    def find_bone(self, cage: Tensor | None) -> None:
        """From here on, it has its budget. A cone beam's shading hides it."""
        body = self.problem.bodies[0]
        if self.tissues and body.tones.is_ct and not self.problem.fixed.is_shaded:
            self.tissues = with_bone(self.tissues, body, cage)

    def look_ahead(self, levels: list[Level]) -> None:
        """Have each scan make the features that `lungs` will need, which it keeps."""
        if self.problem.device.type != "cpu":
            return  # a GPU is quick at them, and is left alone while it records a network's step
        blurs = {self._for_voxels(level).blur_mm for level in levels}
        for scan in (self.problem.fixed, self.problem.moving):
            in_parallel(scan.features, blurs)

    def lungs(self, field: Field, levels: list[Level], changed: Sampler | None = None) -> Field:
        """`changed` is a soft mask of what is not to be compared."""
        for level in map(self._for_voxels, levels):
            start = field.on(coarsened(self.problem.lattice(), level.spacing_mm))
            field = self._refine(in_lungs(self.problem, level, changed), start, level)
        return field

    def layer(
        self, layer: Layer, field: Field, levels: list[Level], held: Tensor | None = None
    ) -> Field:
        """`held` is a soft mask on the body's grid, of where the field is known already."""
        body = self.problem.bodies[0].grid
        for level in map(self._for_voxels, levels):
            start = field.on(coarsened(layer.grid, level.spacing_mm))
            anchor = None
            if held is not None:
                sparse = coarsened(body, level.spacing_mm)
                anchor = ANCHOR * resize(
                    blur(held, body, level.spacing_mm / 3, sparse)[None], sparse, start.grid
                )[0].clamp_(min=0)
            field = self._refine(layer.compare(start, level), start, level, anchor)
        return field

    def _refine(
        self, images: Comparison, start: Field, level: Level, anchor: Tensor | None = None
    ) -> Field:
        problem, restraint = self.problem, None
        if self.tissues:
            turn = nearest_turn(problem.start.matrix) if problem.is_whole else np.eye(3)
            restraint = Restraint(self.tissues, start.grid, images.coverage, turn, problem.device)
        field, losses = refine(images, start, level, anchor, restraint)
        self.losses.append(losses)
        return field

    def _for_voxels(self, level: Level) -> Level:
        """Coarse voxels hold less detail, and fewer facts to set against bending."""
        whole = self.problem.is_whole
        voxels = LEAST_BODY_BLUR_VOXELS if whole else LEAST_BLUR_VOXELS
        blur_mm = max(level.blur_mm, round(voxels * self.problem.voxel_mm, 1))
        factor = blur_mm / level.blur_mm
        if not whole:
            return level._replace(blur_mm=blur_mm, rigidity=level.rigidity * factor**2)
        # The organs have steadied the lungs' edge, and such voxels show no vessels there.
        rim = min(level.rim + factor - 1, 1)
        return level._replace(blur_mm=blur_mm, rigidity=level.rigidity * factor, rim=rim)
