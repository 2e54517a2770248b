"""Fetch a hub data set's split into a Parquet file, or some of its files as they are.

The download runs in a helper process, because `datasets` may import torch.
"""

import glob
import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

from nbtrain.core import helper_process
from nbtrain.core.errors import InputError, RunFailed
from nbtrain.core.files import digest, new_folder
from nbtrain.core.text import say
from nbtrain.data.objects import choose_split

_FILE_NAME = re.compile(r"\.(parquet|jsonl?|[ct]sv|txt|xlsx|conllu?|tmx|gz)$", re.IGNORECASE)
_BATCH_ROWS = 10_000


def download(address: str, splits: tuple[str, ...]) -> tuple[Path, ...]:
    """From hf://owner/dataset[/config][:split] or hf://datasets/owner/dataset/path."""
    location, _, split = address.removeprefix("hf://").removeprefix("datasets/").partition(":")
    parts = location.strip("/").split("/")
    names_files = len(parts) > 3 or (len(parts) == 3 and bool(_FILE_NAME.search(location) or glob.has_magic(location)))
    if len(parts) < 2 or (names_files and split):
        raise InputError(
            f"{address} is neither hf://owner/dataset[/config][:split] nor hf://datasets/owner/dataset/FILE."
        )
    wanted = (split,) if split else splits
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "nbtrain" / "hub" / digest([parts, () if names_files else wanted])
    if not folder.exists():
        if importlib.util.find_spec("datasets") is None:
            raise InputError(f"Reading {address} needs the datasets package: pip install datasets")
        say(f"Downloading {address} ...")
        with new_folder(folder) as scratch:
            try:
                if names_files:
                    helper_process.call(f"{__name__}:fetch_files", scratch, "/".join(["datasets", *parts]))
                else:
                    repository, config = "/".join(parts[:2]), "".join(parts[2:]) or None
                    helper_process.call(f"{__name__}:fetch_split", scratch, repository, config, wanted)
            except RunFailed as error:
                raise InputError(
                    f"{address} could not be downloaded. Check the name and the network.\n{error}"
                ) from None
    return tuple(sorted(path for path in folder.rglob("*") if path.is_file()))


def fetch_files(folder: Path, pattern: str) -> None:
    from huggingface_hub import HfFileSystem

    hub = HfFileSystem()
    names = [name for match in hub.glob(pattern) for name in hub.find(match)]
    if not names:
        raise InputError(f"The hub has no file hf://{pattern}. Check the path under the data set's Files tab.")
    shared = os.path.commonpath([Path(name).parent for name in names])
    for name in names:
        target = folder / Path(name).relative_to(shared)
        target.parent.mkdir(parents=True, exist_ok=True)
        hub.get_file(name, str(target))


def fetch_split(folder: Path, repository: str, config: str | None, wanted: tuple[str, ...]) -> None:
    """A split may be sliced or joined as `datasets` allows, as in train[:10%]+test."""
    import datasets
    import pyarrow.parquet as pq

    repository, _, revision = repository.partition("@")
    settings: dict[str, Any] = {"path": repository, "name": config, "revision": revision or None}
    files = datasets.load_dataset_builder(**settings).config.data_files
    files = {str(name): list(paths) for name, paths in files.items()}
    split = wanted[0] if len(wanted) == 1 else choose_split(list(files), wanted, repository)
    names = list(files) if split == "all" else [part.partition("[")[0].strip() for part in split.split("+")]
    # Given only `split`, datasets would download and build all the others too.
    own = {name: files[choose_split(list(files), (name,), repository)] for name in names}
    rows = datasets.load_dataset(**settings, data_files=own, split=split, verification_mode="no_checks")
    described = {"huggingface": json.dumps({"info": {"features": rows.features.to_dict()}, "label_names": True})}
    with pq.ParquetWriter(folder / "data.parquet", rows.features.arrow_schema.with_metadata(described)) as writer:
        for batch in rows.with_format("arrow").iter(_BATCH_ROWS):
            writer.write_table(batch)
