"""Registerd in the workers of a DataLoader."""

from tempfile import TemporaryDirectory

import torch
from monai.data import DataLoader, Dataset
from monai.transforms import Compose, LoadImaged
from sample_files import sample_files

from lipreg.monai import Registerd

pipeline = Compose(
    [
        LoadImaged(["fixed", "moving"], ensure_channel_first=True),
        Registerd("fixed", "moving", summary_key="summary", quality="fast"),
    ]
)

if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        dataset = Dataset([sample_files(folder)] * 2, pipeline)
        print("one ddf:", tuple(dataset[0]["ddf"].shape))
        # On a machine with a GPU, torch takes no gradients in a fork of a process that has.
        start = "spawn" if torch.cuda.is_available() else None
        for batch in DataLoader(
            dataset, batch_size=2, num_workers=1, multiprocessing_context=start
        ):
            print("a batch:", tuple(batch["ddf"].shape), batch["summary"]["status"])
