"""Fetch hf://owner/dataset[/config][:split] into a Parquet file.

The download runs in a subprocess, because `datasets` may import torch.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from nbtrain.core.errors import InputError
from nbtrain.core.files import digest, new_folder
from nbtrain.core.text import say


def download(address: str, splits: tuple[str, ...]) -> Path:
    location, _, split = address.removeprefix("hf://").removeprefix("datasets/").partition(":")
    parts = location.strip("/").split("/")
    if len(parts) not in (2, 3):
        raise InputError(f"{address} is not of the form hf://owner/dataset[/config][:split].")
    wanted = (split,) if split else splits
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "nbtrain" / "hub" / digest([parts, wanted])
    if not folder.exists():
        if importlib.util.find_spec("datasets") is None:
            raise InputError(f"Reading {address} needs the datasets package: pip install datasets")
        say(f"Downloading {address} ...")
        with new_folder(folder) as scratch:
            arguments = [str(scratch / "data.parquet"), "/".join(parts[:2]), "".join(parts[2:]), *wanted]
            child = subprocess.run([sys.executable, "-P", "-m", __name__, *arguments], capture_output=True, text=True)
            if child.returncode:
                reason = child.stdout.strip() or child.stderr.strip()[-500:]
                raise InputError(f"{address} could not be downloaded. Check the name and the network.\n{reason}")
    return folder / "data.parquet"


def _fetch(target: str, repository: str, config: str, *splits: str) -> None:
    import datasets

    from nbtrain.data.objects import to_frame

    try:
        to_frame(datasets.load_dataset(repository, config or None), repository, splits).to_parquet(target)
    except Exception as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    _fetch(*sys.argv[1:])
