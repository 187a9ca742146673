"""Register once, and read the result from disk ever after."""

from pathlib import Path
from tempfile import TemporaryDirectory

from monai.data import PersistentDataset
from monai.data.utils import pickle_hashing
from monai.transforms import Compose, LoadImaged
from sample_files import sample_files

from lipreg.monai import Registerd

pipeline = Compose(
    [
        LoadImaged(["fixed", "moving"], ensure_channel_first=True),
        Registerd("fixed", "moving", summary_key="summary", quality="fast"),
    ]
)

with TemporaryDirectory() as folder:
    dataset = PersistentDataset(
        [sample_files(folder)],
        pipeline,
        cache_dir=Path(folder, "cache"),
        hash_transform=pickle_hashing,  # other options get another cache entry
    )
    fitted, cached = dataset[0], dataset[0]

print("the cached ddf:", tuple(cached["ddf"].shape))
