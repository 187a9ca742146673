"""Registerd in a Compose, after lazy transforms, under inference mode and autocast."""

from tempfile import TemporaryDirectory

import torch
from monai.networks.blocks import Warp
from monai.transforms import Compose, LoadImaged, Orientationd
from sample_files import sample_files

from lipreg.monai import Registerd

keys = ["fixed", "moving", "lungs"]
pipeline = Compose(
    [
        LoadImaged(keys, ensure_channel_first=True),
        Orientationd(keys, axcodes="RAS"),
        Registerd("fixed", "moving", label_keys="lungs", quality="fast"),
    ],
    lazy=True,
)

with TemporaryDirectory() as folder, torch.inference_mode(), torch.autocast("cpu"):
    sample = pipeline(sample_files(folder))

again = Warp()(sample["moving"][None], sample["ddf"][None])[0]
print(f"Warp differs from `warped` by {(again - sample['warped']).abs().max():.3f} HU at most")
print(f"the warped lungs fill {int(sample['warped_lungs'].sum())} voxels")
