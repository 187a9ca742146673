"""Register once, keep the result in memory, and augment it anew in each epoch."""

from tempfile import TemporaryDirectory

from monai.data import CacheDataset
from monai.transforms import Compose, LoadImaged, RandGaussianNoised
from sample_files import sample_files

from lipreg.monai import Registerd

pipeline = Compose(
    [
        LoadImaged(["fixed", "moving"], ensure_channel_first=True),
        Registerd("fixed", "moving", quality="fast"),
        RandGaussianNoised("warped", prob=1, std=20),
    ]
)

with TemporaryDirectory() as folder:
    dataset = CacheDataset([sample_files(folder)], pipeline, progress=False)

epochs = [dataset[0] for _ in range(2)]
print("warped:", [tuple(sample["warped"].shape) for sample in epochs])
