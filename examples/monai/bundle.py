"""Registerd from a bundle's config."""

from pathlib import Path
from tempfile import TemporaryDirectory

from monai.bundle import ConfigParser
from sample_files import sample_files

config = ConfigParser()
config.read_config(Path(__file__).with_suffix(".json"))

with TemporaryDirectory() as folder:
    config["files"] = sample_files(folder)
    sample = config.get_parsed_content("dataset")[0]

print("keys:", ", ".join(sample))
