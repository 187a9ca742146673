"""The Lipschitz constant of a network, from above by its norms and from below by search."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lipreg.errors import InputError
from lipreg.nn.component import Component, spectral_norm

_NON_EXPANSIVE = (nn.Identity, nn.ReLU, nn.Tanh, nn.Softplus)


def component_bounds(network: nn.Module) -> dict[str, float]:
    """The bound of each component, keyed by its position and class.

    It reads lipreg's components, `nn.Linear` and torch's 1-Lipschitz activations, nested in any
    `nn.Sequential`s. Other modules are refused, since their `forward` could do anything.
    """
    return {
        f"{position}:{type(module).__name__}": _bound(module)
        for position, module in enumerate(_components(network))
    }


def lipschitz_bound(network: nn.Module) -> float:
    """The product of `component_bounds`."""
    return math.prod(component_bounds(network).values())


def jacobian(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """Differentiable (N, outputs, inputs) Jacobians of a row-wise function at (N, inputs)."""
    points = points if points.requires_grad else points.detach().requires_grad_()
    values = function(points).reshape(len(points), -1)
    rows = [torch.autograd.grad(v.sum(), points, create_graph=True)[0] for v in values.unbind(1)]
    return torch.stack(rows, 1)


@torch.enable_grad()
def empirical_constant(
    function: Callable[[Tensor], Tensor], points: Tensor, *, steps: int = 50
) -> float:
    """The largest ‖Jacobian‖₂ found by searching from (N, inputs) points, within their box.

    Each step keeps the steeper half of the points and scatters copies ever closer round them,
    which also works where the Jacobian is piecewise constant.
    """
    generator = torch.Generator(points.device).manual_seed(0)
    low, high = points.amin(0), points.amax(0)
    best = 0.0
    for step in range(steps + 1):
        slopes = torch.linalg.matrix_norm(jacobian(function, points).detach(), 2)
        best = max(best, float(slopes.max()))
        steep = points[slopes.topk((len(points) + 1) // 2).indices]
        noise = torch.empty_like(steep).normal_(generator=generator)
        scattered = steep + noise * (high - low) * 0.1 * 0.9**step
        points = torch.cat([steep, scattered.clamp(low, high)])
    return best


def _components(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        return [component for child in module for component in _components(child)]
    return [module]


def _bound(module: nn.Module) -> float:
    if isinstance(module, Component):
        return module.bound()
    if isinstance(module, nn.Linear):
        return spectral_norm(module.weight)
    if isinstance(module, _NON_EXPANSIVE):
        return 1.0
    raise InputError(
        f"no Lipschitz bound is known for {type(module).__name__}: subclass lipreg.nn.Component"
    )
