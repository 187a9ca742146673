"""The bending energy of a field on a grid, and the step that trades it against the images."""

from collections.abc import Callable
from functools import lru_cache
from operator import call

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import in_parallel
from lipreg.fields.filters import separable, smoothers
from lipreg.fields.jacobians import dot
from lipreg.fields.sampling import as_tensor
from lipreg.fields.solver import conjugate_gradients
from lipreg.geometry import Grid

# Where the curvature, per mm, is above this, the field gives way. So lobes can shear at a fissure.
KINK = 0.015
MOST_YIELD = 10.0  # times softer; without a limit, a kink sharpens itself until it folds
SOLVER_STEPS = 12  # each system is only a linearisation, and not worth solving exactly
# The blurs, in nodes, over which a kink is sensed and by which the mask is grown.
KINK_REACH, MASK_REACH = 2.0, 1.0
# The solver's guess at the stiffness that the images give a node, and the least that any gets.
TYPICAL_STIFFNESS, DAMPING = 0.015, 3e-5
# The higher modes are too stiff to move, and would cost most of the time. A soft field needs more.
MODE_SHARE, FEWEST_MODES = 0.6, 16
MANY_NODES = 25_000  # with fewer, a second core takes longer to start than it saves


class Bending:
    """Works in the vibration modes of free beams along the axes, where the Laplacian is diagonal.

    Affine fields cost nothing, even at the grid's border. `inside` is the mask, (1, *grid.shape).
    `outside` and `rigidity` are as in a `Level`.
    """

    def __init__(self, grid: Grid, inside: Tensor, outside: float, rigidity: float) -> None:
        share = MODE_SHARE / min(rigidity, 1) ** 0.25
        beams = [
            _beam(size, max(round(share * size), FEWEST_MODES), inside.device)
            for size in grid.shape
        ]
        self._shapes = [shapes for shapes, _ in beams]
        self._transposed = [shapes.T.contiguous() for shapes in self._shapes]
        a, b, c = (rates / mm**2 for (_, rates), mm in zip(beams, grid.spacing, strict=True))
        self._laplacian = a[:, None, None] + b[:, None] + c
        self._neighbourhood = smoothers(grid, KINK_REACH, inside.device)
        grown = (2 * separable(inside, smoothers(grid, MASK_REACH, inside.device))).clamp(max=1)
        self._rigidity = outside + (1 - outside) * grown

    def step(
        self, field: Tensor, gradient: Tensor, hessian: Callable[[Tensor], Tensor], weight: Tensor
    ) -> Tensor:
        """The change d of a (3, *shape) `field` that minimises, by conjugate gradients,

        Σ gradient·d + d·hessian(d) / 2 + weight · rigidity · |Δ(field + d)|² / 2.
        """
        curvature = self._to_nodes(self._laplacian * self._to_modes(field))
        squared = separable(dot(curvature, curvature)[None], self._neighbourhood)
        rigidity = weight * self._rigidity / (1 + squared / KINK**2).clamp(max=MOST_YIELD)

        def moments(curved: Tensor) -> Tensor:
            return self._to_modes(curved.mul_(rigidity)).mul_(self._laplacian)

        def response(modes: Tensor) -> Tensor:
            halves = (
                lambda: self._to_modes(hessian(self._to_nodes(modes))),
                lambda: moments(self._to_nodes(self._laplacian * modes)),
            )
            run = in_parallel if field[0].numel() > MANY_NODES else map
            from_images, from_bending = run(call, halves)
            return from_images.add_(from_bending).add_(modes, alpha=DAMPING)

        compliance = 1 / (weight * self._laplacian**2 + TYPICAL_STIFFNESS)
        residual = -(self._to_modes(gradient) + moments(curvature))
        return self._to_nodes(conjugate_gradients(response, residual, compliance.mul, SOLVER_STEPS))

    def _to_modes(self, values: Tensor) -> Tensor:
        return separable(values, self._transposed)

    def _to_nodes(self, modes: Tensor) -> Tensor:
        return separable(modes, self._shapes)


@lru_cache(256)
def _beam(size: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The lower modes of a beam with nodes 1 apart, as columns, and the curvature of each."""
    second = np.diff(np.eye(size), 2, 0)
    energies, shapes = np.linalg.eigh(second.T @ second)
    return as_tensor(shapes[:, :count], device), as_tensor(energies[:count].clip(0) ** 0.5, device)
