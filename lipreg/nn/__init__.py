"""Torch modules with Lipschitz bounds from exact norms, and the loop that trains them."""

from lipreg.nn.activations import FullSort, Gaussian, GroupSort, Householder, MaxMin, ReLU, Sine
from lipreg.nn.bounds import component_bounds, empirical_constant, jacobian, lipschitz_bound
from lipreg.nn.component import Component
from lipreg.nn.embeddings import FourierFeatures, PositionalEncoding, RandomFourierFeatures
from lipreg.nn.layers import SLL, BjorckLinear, ProjectedLinear, SpectralLinear
from lipreg.nn.networks import ACTIVATIONS, LAYERS, Activation, Layer, LipschitzNetwork
from lipreg.nn.training import choose_device, fitting, full_precision, train

__all__ = [
    "ACTIVATIONS",
    "LAYERS",
    "SLL",
    "Activation",
    "BjorckLinear",
    "Component",
    "FourierFeatures",
    "FullSort",
    "Gaussian",
    "GroupSort",
    "Householder",
    "Layer",
    "LipschitzNetwork",
    "MaxMin",
    "PositionalEncoding",
    "ProjectedLinear",
    "RandomFourierFeatures",
    "ReLU",
    "Sine",
    "SpectralLinear",
    "choose_device",
    "component_bounds",
    "empirical_constant",
    "fitting",
    "full_precision",
    "jacobian",
    "lipschitz_bound",
    "train",
]
