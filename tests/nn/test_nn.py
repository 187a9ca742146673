import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import pytest
import torch

from lipreg import InputError, nn
from lipreg.budget import ALLOCATIONS, allocate
from lipreg.nn import full_precision


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def points(count=64, inputs=3):
    return 2 * torch.rand(count, inputs, generator=seeded(1)) - 1


def k_min_for(allocation):
    return None if allocation in ("uniform", "all-first") else 0.6


@pytest.mark.parametrize("allocation", ALLOCATIONS)
def test_shares_multiply_to_the_budget_and_fall(allocation):
    for budget, count in product((0.5, 1, 2, 300), (2, 5, 9)):
        shares = allocate(budget, count, allocation, k_min=k_min_for(allocation))
        assert len(shares) == count
        assert math.prod(shares) == pytest.approx(budget, rel=1e-10)
        if k_min_for(allocation):
            assert shares[-1] == pytest.approx(0.6)
            assert shares == sorted(shares, reverse=True)


def test_allocations_have_the_papers_shapes():
    assert allocate(8, 3) == pytest.approx([2, 2, 2])
    assert allocate(8, 3, "all-first") == [8, 1, 1]
    assert allocate(24, 4, "linear", k_min=4) == pytest.approx([1, 2, 3, 4])
    assert allocate(40, 4, "cosine", k_min=5) == pytest.approx([1, 2, 4, 5])
    assert allocate(24, 4, "linear", k_min=1) == pytest.approx([4, 3, 2, 1])
    assert allocate(64, 4, "exponential", k_min=1) == pytest.approx([8, 4, 2, 1])
    assert allocate(40, 4, "cosine", k_min=1) == pytest.approx([5, 4, 2, 1])


@pytest.mark.parametrize(
    ("budget", "count", "strategy", "k_min"),
    [
        (0, 3, "uniform", None),
        (math.nan, 3, "uniform", None),
        (2, 0, "uniform", None),
        (2, 3, "uniform", 0.5),
        (2, 3, "steep", None),
        (2, 7, "cosine", 0),
        (2, 1, "exponential", 1),
    ],
)
def test_impossible_allocations_are_refused(budget, count, strategy, k_min):
    with pytest.raises(InputError):
        allocate(budget, count, strategy, k_min=k_min)


@pytest.mark.parametrize(("layer", "activation"), list(product(nn.LAYERS, nn.ACTIVATIONS)))
def test_empirical_constant_within_bound_within_budget(layer, activation):
    x, budget = points(24), 2.0
    for allocation, embedded in product(ALLOCATIONS, (False, True)):
        network = nn.LipschitzNetwork(
            3, 2, budget=budget, width=12, depth=3, layer=layer, activation=activation,
            allocation=allocation, k_min=k_min_for(allocation), generator=seeded(),
            fourier=torch.randn(6, 3, generator=seeded()) if embedded else None,
            frequency=3.0 if embedded else None,
        )  # fmt: skip

        def too_steep(_, network=network):
            return (network(x) - 50 * x[:, :2]).square().mean()

        for _ in ("before training", "after"):
            assert (
                0
                < nn.empirical_constant(network, x, steps=1)
                <= nn.lipschitz_bound(network)
                <= budget
            )
            nn.train(network, too_steep, steps=2, learning_rate=0.5, precondition=embedded)


@pytest.mark.parametrize("layer", ["spectral", "bjorck", "sll"])
def test_layers_hold_their_bound_for_any_weights(layer):
    network = nn.LipschitzNetwork(3, 3, budget=2, width=16, layer=layer, generator=seeded())
    for scale in (1e-3, 1, 1e3):
        with torch.no_grad():
            for parameter in network.parameters():
                parameter.normal_(0, scale if parameter.ndim == 2 else 1, generator=seeded())
        with torch.autocast("cpu"):
            assert nn.lipschitz_bound(network) <= 2


def test_bjorck_is_orthogonal():
    layer = nn.BjorckLinear(20, 12, 3.0)
    torch.nn.init.normal_(layer.weight, generator=seeded())
    assert torch.linalg.svdvals(layer.matrix()).tolist() == pytest.approx([3] * 12, rel=2e-3)


@pytest.mark.parametrize(
    "component",
    [
        nn.Sine(1.7),
        nn.Sine(1.7, frequency=30),
        nn.Gaussian(1.7),
        nn.Gaussian(1.7, frequency=5),
        nn.ReLU(1.7),
        nn.MaxMin(1.7),
        nn.GroupSort(1.7, group=2),
        nn.FullSort(1.7),
        nn.Householder(4, 1.7),
        nn.SLL(4, 1.7, generator=seeded()),
        nn.PositionalEncoding(4, 3, 1.7),
        nn.RandomFourierFeatures(4, 16, 1.7, generator=seeded()),
    ],
    ids=repr,
)
def test_components_attain_their_share(component):
    assert nn.empirical_constant(component, points(inputs=4)) == pytest.approx(1.7, rel=1e-3)


def test_the_papers_forms_and_constants():
    z = points(inputs=4)
    torch.testing.assert_close(nn.Sine(3)(z), (3 * z).sin())
    torch.testing.assert_close(nn.Gaussian(1 / (0.4 * math.e**0.5))(z), (-(z**2) / 0.32).exp())
    torch.testing.assert_close(nn.Householder(4)(z), nn.MaxMin()(z))
    assert nn.PositionalEncoding(1, 5).bound() == pytest.approx(math.pi * math.sqrt((4**5 - 1) / 3))
    features = nn.RandomFourierFeatures(4, 9, sigma=2, generator=seeded())
    largest = torch.linalg.eigvalsh(features.frequencies.T @ features.frequencies)[-1]
    assert features.bound() == pytest.approx(2 * math.pi * largest.sqrt().item())


def test_bounds_of_a_foreign_network():
    linear = torch.nn.Linear(2, 2)
    linear.weight.data = torch.diag(torch.tensor([3.0, 0.5]))
    network = torch.nn.Sequential(torch.nn.Sequential(linear, torch.nn.Tanh()), nn.Sine(2))
    assert nn.component_bounds(network) == {"0:Linear": 3, "1:Tanh": 1, "2:Sine": 2}
    with pytest.raises(InputError, match="LayerNorm"):
        nn.lipschitz_bound(torch.nn.Sequential(torch.nn.LayerNorm(2)))


@pytest.mark.parametrize("amsgrad", [False, True])
def test_training_matches_torchs_adam(amsgrad):
    x = points()
    ours, theirs = (nn.LipschitzNetwork(3, 3, budget=2, width=8, generator=seeded()) for _ in "ab")
    options = {"betas": (0.9, 0.9), "amsgrad": amsgrad}
    nn.train(
        ours,
        lambda _: (ours(x) - x).square().mean(),
        steps=20,
        learning_rate=0.01,
        decay=False,
        **options,
    )
    optimiser = torch.optim.Adam(theirs.parameters(), 0.01, **options)
    for _ in range(20):
        optimiser.zero_grad()
        (theirs(x) - x).square().mean().backward()
        optimiser.step()
    torch.testing.assert_close(ours(x), theirs(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(64, 3), (3, 64), (64, 1)])
def test_a_thin_projected_layer_is_scaled_only_when_it_must_be(shape):
    layer = nn.ProjectedLinear(*shape)
    for scale in (0.01, 0.2, 50):
        layer.weight.data = scale * torch.randn(shape[::-1], generator=seeded())
        before = layer.weight.detach().clone()
        layer.project()
        assert torch.equal(layer.weight, before) == (scale == 0.01)
        assert scale == 0.01 or 0.8 < layer.bound() <= 1


def test_preconditioning_fits_correlated_inputs_sooner():
    x = (
        points(inputs=8)
        * torch.logspace(0, -2, 8)
        @ nn.SpectralLinear(8, 8, generator=seeded()).weight.detach()
    )
    y = x @ points(8, 4)

    def error(precondition):
        layer = torch.nn.Linear(8, 4, bias=False)
        torch.nn.init.zeros_(layer.weight)
        options = {"steps": 60, "learning_rate": 0.2, "precondition": precondition}
        return nn.train(layer, lambda _: (layer(x) - y).square().mean(), **options)[-1]

    assert error(True) < 0.5 * error(False)


@pytest.mark.parametrize("shape", [(12, 20), (20, 12), (12, 12)])
def test_a_tangent_step_keeps_a_layer_orthogonal(shape):
    layer = nn.ProjectedLinear(*shape, generator=seeded())
    step = 0.01 * layer.tangent(points(*shape[::-1]))
    assert step.norm() > 0.03
    assert (torch.linalg.svdvals(layer.weight + step) - 1).abs().max() < 2e-3


def test_batches_reach_the_loss_in_order():
    network, seen = nn.SpectralLinear(3, 1), []
    batches = points(12).view(4, 3, 3)

    def loss(batch):
        seen.append(batch)
        return network(batch).mean()

    nn.train(network, loss, steps=4, learning_rate=0.01, batches=batches)
    assert torch.equal(torch.stack(seen), batches)


def test_overlapping_fits_leave_the_callers_precision(request):
    products = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "bf16"
    first, second = (full_precision(torch.device("cpu")) for _ in range(2))
    first.__enter__()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert products.fp32_precision == "ieee"
        thread.submit(second.__exit__, None, None, None).result()
    assert products.fp32_precision == "bf16"
