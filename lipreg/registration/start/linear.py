"""Gauss-Newton steps on many rigid or affine maps at once."""

import torch
from torch import Tensor

from lipreg.fields.sampling import Sampler

UNIT_MM = 100.0  # a turn or a stretch is measured by how far it moves a point this far out
OUTLIER = 0.5  # a difference beyond this pulls no harder
DAMPING = 0.01  # of the mean stiffness, for the motions that an image hardly shows
# The stiffness with which an affine map is drawn towards a rigid one, in the same unit.
SHAPE_KEPT = 0.02
# A correlation counts as this power of the share of the structure that both images show.
OVERLAP_POWER = 0.3


class LinearFit:
    """Maps are (K, 4, 4) tensors. They carry `points` of the image `own` into `other`.

    Both samplers give the contrast, whether it is in view, and its three slopes.
    """

    def __init__(self, points: Tensor, own: Sampler, other: Sampler) -> None:
        self._points, self._other = points, other
        values = own(points)
        self._wanted, self._seen, self._slopes = values[:, 0], values[:, 1], values[:, 2:]

    def scores(self, maps: Tensor) -> Tensor:
        """The correlation under each map, lowered where the images overlap little."""
        values = self._looked_up(maps)[1]
        found, weights = values[..., 0], values[..., 1] * self._seen
        shared = weights @ self._wanted.square()
        spread = (shared * (weights * found.square()).sum(1)).sqrt().clamp(min=1e-6)
        share = shared / (self._seen @ self._wanted.square()).clamp(min=1e-6)
        return (weights * found) @ self._wanted / spread * share**OVERLAP_POWER

    def refined(
        self, maps: Tensor, steps: int, *, affine: bool, shape_kept: float = SHAPE_KEPT
    ) -> Tensor:
        motions, eye = _MOTIONS[: 12 if affine else 6].to(maps), torch.eye(4).to(maps)
        for _ in range(steps):
            mapped, values = self._looked_up(maps)
            residuals = values[..., 0] - self._wanted
            weights = values[..., 1] * self._seen * (1 + (residuals / OUTLIER) ** 2).rsqrt()
            # Each image's slope carries its own noise, so their mean is the better guide.
            slopes = values[..., 2:].lerp(self._slopes @ maps[:, :3, :3].mT, 0.5)
            centre = mapped.mean(1, keepdim=True)
            arms = torch.cat([mapped - centre, torch.ones_like(weights)[..., None]], -1)
            rows = (slopes[..., None] * arms[..., None, :]).flatten(2) @ motions[:, :3].flatten(1).T
            weighted = (rows * weights[..., None]).mT
            hessian, gradient = weighted @ rows, (weighted @ residuals[..., None])[..., 0]
            diagonal = hessian.diagonal(dim1=1, dim2=2)
            stiffness = diagonal.mean(1, keepdim=True) + 1e-9
            diagonal += DAMPING * stiffness
            if affine:
                stretch = (maps[:, :3, :3] @ maps[:, :3, :3].mT - eye[:3, :3]) / 2
                amounts = stretch.flatten(1) @ motions[6:, :3, :3].flatten(1).T * UNIT_MM**2
                gradient[:, 6:] += shape_kept * stiffness * amounts
                diagonal[:, 6:] += shape_kept * stiffness
            change = torch.tensordot(-torch.linalg.solve(hessian, gradient), motions, 1)
            about = eye.repeat(len(maps), 1, 1)
            about[:, :3, 3] = centre[:, 0]
            maps = about @ torch.linalg.matrix_exp(change) @ (2 * eye - about) @ maps
        return maps

    def _looked_up(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        mapped = self._points @ maps[:, :3, :3].mT + maps[:, None, :3, 3]
        return mapped, self._other(mapped.view(-1, 3)).view(*mapped.shape[:2], -1)


def _motions() -> Tensor:
    """(12, 4, 4) generators: three shifts, three turns, three stretches and three shears."""
    motions = torch.zeros(4, 3, 4, 4)
    for axis in range(3):
        a, b = (axis + 1) % 3, (axis + 2) % 3
        motions[0, axis, axis, 3] = 1
        motions[1, axis, a, b], motions[1, axis, b, a] = -1 / UNIT_MM, 1 / UNIT_MM
        motions[2, axis, axis, axis] = 1 / UNIT_MM
        motions[3, axis, a, b] = motions[3, axis, b, a] = 0.5**0.5 / UNIT_MM
    return motions.flatten(0, 1)


_MOTIONS = _motions()
