"""The NODEO baseline (Wu et al. 2022): a small CNN gives the velocity of an ODE on the grid."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from lipreg.cores import torch_threads
from lipreg.fields.filters import blur, separable
from lipreg.fields.jacobians import determinant, differences
from lipreg.fields.sampling import Sampler, as_tensor, world_points
from lipreg.geometry import Grid, Volume
from lipreg.nn import train
from lipreg.registration.prealign import centroid_shift
from lipreg.registration.problem import Fit, Problem

# Its window, kernel and weights are stated in voxels, which are this size here.
VOXEL_MM = 3.0
WINDOW, KERNEL = 21, 15
CHANNELS, BOTTLENECK = 32, 16
# The published weights of its three penalties, the det J below which the first acts, and its rate.
FOLDING, SMOOTHNESS, SIZE, LEAST_DET, RATE = 2.5, 0.05, 5e-5, 0.5, 0.005


class _Velocity(nn.Module):
    """(3, *shape) positions in [-1, 1] to a smooth velocity in voxels, for any shape."""

    def __init__(self, shape: tuple[int, ...], generator: torch.Generator) -> None:
        super().__init__()
        self.halved = [math.ceil(n / 2) for n in shape]
        self.quarter = [math.ceil(n / 4) for n in shape]
        encoded = CHANNELS * math.prod(math.ceil(n / 32) for n in self.halved)
        make = nn.utils.skip_init
        parts: list[nn.Module] = []
        for inputs in (3, *[CHANNELS] * 4):
            parts += [
                make(nn.Conv3d, inputs, CHANNELS, 3, 2, 1, padding_mode="replicate"),
                nn.ReLU(),
            ]
        parts += [nn.Flatten(), make(nn.Linear, encoded, BOTTLENECK), nn.ReLU()]
        self.layers = nn.Sequential(
            *parts, make(nn.Linear, BOTTLENECK, 3 * math.prod(self.quarter))
        )
        for layer in self.layers:
            if isinstance(layer, nn.Conv3d | nn.Linear):
                limit = layer.weight[0].numel() ** -0.5
                for parameter in layer.parameters():
                    nn.init.uniform_(parameter, -limit, limit, generator)
        # Upsampling and two passes of the box filter are one matrix along each axis.
        self.smoothers = [
            _box(n, KERNEL)
            @ _box(n, KERNEL)
            @ interpolate(torch.eye(m)[None], n, mode="linear")[0].T
            for n, m in zip(shape, self.quarter, strict=True)
        ]

    def forward(self, positions: Tensor) -> Tensor:
        coarse = self.layers(interpolate(positions[None], self.halved)).view(3, *self.quarter)
        return separable(coarse, [matrix.to(coarse.device) for matrix in self.smoothers])


@torch_threads()
def fit_nodeo(
    problem: Problem, *, integrator: Literal["euler", "rk4"] = "euler", steps: int = 300
) -> Fit:
    fixed, moving, device = problem.fixed, problem.moving, problem.device
    grid = problem.lattice(VOXEL_MM)
    nodes = world_points(grid, device).view(-1, 3)
    shift = centroid_shift(fixed, moving, problem.generator)
    # Everything outside the masks is painted as chest wall.
    wanted, lookup = (
        Sampler(
            blur(1 - scan.mask * (1 - scan.image), scan.grid, VOXEL_MM / 3, scan.grid)[None],
            scan.grid,
        )
        for scan in (fixed, moving)
    )
    target = wanted(nodes).view(grid.shape)
    to_mm = as_tensor(grid.affine[:3, :3].T, device)
    half = as_tensor((np.array(grid.shape) - 1) / 2, device).view(3, 1, 1, 1)
    identity = world_points(Grid(grid.shape, np.eye(4)), device).movedim(-1, 0)
    windows = [_box(n, WINDOW).to(device) for n in grid.shape]
    network = _Velocity(grid.shape, problem.generator).to(device)

    def velocity(flow: Tensor | float) -> Tensor:
        return network((identity + flow) / half - 1)

    def integrate() -> Tensor:
        """The displacement in voxels after one step of the solver, as published."""
        k1 = velocity(0.0)
        if integrator == "euler":
            return k1
        k2 = velocity(k1 / 2)
        k3 = velocity(k2 / 2)
        return (k1 + 2 * k2 + 2 * k3 + velocity(k3)) / 6

    def loss(_: int) -> Tensor:
        flow = integrate()
        warped = lookup(nodes + shift + flow.flatten(1).T @ to_mm).view(grid.shape)
        gradients = differences(flow, central=False)
        smoothness = torch.stack(gradients).square().mean() * 3
        folding = (LEAST_DET - determinant(gradients)).relu().square().mean()
        likeness, size = _local_ncc(target, warped, windows), flow.square().mean()
        return 1 - likeness + FOLDING * folding + SMOOTHNESS * smoothness + SIZE * size

    label = problem.label("nodeo")
    losses = train(
        network, loss, steps=steps, learning_rate=RATE, decay=False, amsgrad=True, progress=label
    )
    with torch.no_grad():
        displacement = shift + integrate().movedim(0, -1) @ to_mm
    return Fit(Volume(displacement.cpu().numpy(), grid), [losses], [])


def _box(size: int, width: int) -> Tensor:
    """The matrix of a moving average."""
    near = ((torch.arange(size) - torch.arange(size)[:, None]).abs() <= width // 2).float()
    return near / near.sum(1, keepdim=True)


def _local_ncc(a: Tensor, b: Tensor, windows: list[Tensor]) -> Tensor:
    """The mean squared correlation in the windows."""
    mean_a, mean_b, aa, bb, ab = separable(torch.stack([a, b, a * a, b * b, a * b]), windows)
    variances = (aa - mean_a**2).relu() * (bb - mean_b**2).relu()
    return ((ab - mean_a * mean_b).square() / (variances + 1e-8)).mean()
