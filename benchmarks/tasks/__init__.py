"""Experiments on inpainting, super-resolution and signed distance fields."""
