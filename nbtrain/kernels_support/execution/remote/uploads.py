"""What a run needs on another machine: its files, its record as it is there, and perhaps a token."""

import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import digest, read_json, sha256_of, write_json
from nbtrain.kernels_support.execution.remote.connection import Upload, python_advice
from nbtrain.kernels_support.execution.remote.downloads import travels
from nbtrain.kernels_support.store import fingerprints, housekeeping
from nbtrain.kernels_support.store.folder import RunFolder, located_options
from nbtrain.models.bases import ADAPTER_CONFIG, adapter_in, base_of

_SMALL_BYTES = 1 << 20


def files_of(folder: RunFolder, linked: Sequence[str]) -> list[Upload]:
    """`linked` are the files that its data names, such as images."""
    record, root = folder.record(), folder.path.parent
    groups = [
        [fingerprints.locate(stamp, root) for stamp in described.get("files", ())]
        for described in record["inputs"].values()
    ]
    groups += [list(map(Path, linked)), *(list(_model_files(model)) for model in _models(folder))]
    groups.append([path for path in (folder.path / "inputs").rglob("*") if path.is_file()])
    uploads = [upload for paths in groups for upload in hashed(paths, folder.cache)]
    own = [folder.events, *folder.logs.glob("*"), *(folder.path / "stages").rglob("*")]
    own = [path for path in own if path.is_file() and travels(str(path.relative_to(folder.path)))]
    for upload in hashed([*own, *files_read(folder)], None):
        is_result = upload.size >= _SMALL_BYTES and upload.path.is_relative_to(folder.path / "stages")
        uploads.append(upload._replace(is_copied=not is_result))
    return list({upload.path: upload for upload in uploads}.values())


def hashed(paths: Sequence[Path], cache: Path | None) -> list[Upload]:
    """With a `cache`, files that have not been touched are hashed only once."""
    statuses = [path.stat() for path in paths]
    stamps = [[str(path), one.st_size, one.st_mtime_ns] for path, one in zip(paths, statuses, strict=True)]
    is_large = sum(one.st_size for one in statuses) > 20 * _SMALL_BYTES
    memo = cache / "hashes" / digest(stamps) if cache and is_large else None
    if not (hashes := memo and read_json(memo)):
        hashes = list(map(sha256_of, paths))
        if memo:
            memo.parent.mkdir(parents=True, exist_ok=True)
            write_json(memo, hashes, indent=None)
    return [Upload(path, key, one.st_size) for path, key, one in zip(paths, hashes, statuses, strict=True)]


def files_read(folder: RunFolder) -> list[Path]:
    """Return the files beside the notebook that the run's functions name."""
    record = folder.record()
    names = {name for described in record["inputs"].values() for name in described.get("reads", ())}
    return [path for name in sorted(names) if (path := Path(record["origin"]["folder"], name)).is_file()]


def _models(folder: RunFolder) -> list[Path]:
    """Return the user's model folders, with the bases of those that are adapters."""
    named = list(housekeeping.model_folders(folder).values())
    adapters = filter(None, (adapter_in(str(path)) for path in (*named, *(folder.path / "inputs").glob("*/"))))
    return named + [base for adapter in adapters if (base := Path(base_of(adapter).name)).is_absolute()]


def _model_files(model: Path) -> Iterator[Path]:
    """A model's folder may also hold its history, a Trainer's checkpoints, notebooks or runs."""
    for parent, folders, names in os.walk(model):
        folders[:] = [name for name in folders if not name.startswith((".", "checkpoint-", "nbtrain_runs"))]
        paths = (Path(parent, name) for name in sorted(names) if name[0] != "." and not name.endswith(".ipynb"))
        yield from filter(Path.is_file, paths)


def record_there(folder: RunFolder) -> dict[str, Any]:
    """Return the record of a run that is local there. Its images are checked by their hashes as they arrive."""
    record, root = folder.record(), folder.path.parent
    for described in record["inputs"].values():
        described.pop("linked", None)
        for stamp in described.get("files", ()):
            path = fingerprints.locate(stamp, root)
            stamp |= {"path": str(path), "relative": os.path.relpath(path, root)}
    return record | {"options": located_options(folder) | {"on": None}, "root": str(root), "origin": {}}


def hub_secrets(folder: RunFolder, models: Iterable[str]) -> dict[str, str]:
    """Return the variable with the user's token, if one of the run's hub models is closed to anyone without it."""
    if not importlib.util.find_spec("huggingface_hub"):
        return {}
    from huggingface_hub import get_token

    if not (token := get_token()):
        return {}
    places = (*housekeeping.model_folders(folder).values(), folder.path / "inputs")
    adapters = (read_json(path) for place in places for path in place.rglob(ADAPTER_CONFIG))
    names = {*models, *(str(config.get("base_model_name_or_path")) for config in adapters)}
    closed = [name for name in names if name[:1] != "/" and not _opens(name, False) and _opens(name, token)]
    if closed and folder.record()["options"].get("slurm"):
        print("Slurm saves a job's variables to disk, so the token stays here. Log in to the hub there.", flush=True)
        return {}
    return {"HF_TOKEN": token} if closed else {}


def _opens(name: str, token: str | bool) -> bool:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    with suppress(Exception):  # The client's types differ between its versions, and no token would mend any other.
        try:
            get_hf_file_metadata(hf_hub_url(name, "config.json"), token=token)
        except errors.RepositoryNotFoundError:  # A gated one is such too.
            return False
    return True


def require_same_python(inputs: Mapping[str, Any], host: str, minor: int) -> None:
    if minor != sys.version_info[1] and (own := [name for name, one in inputs.items() if "function" in one]):
        raise InputError(
            f"Your {own[0].partition('.')[0]} is code of Python 3.{sys.version_info[1]}, which the 3.{minor} of {host} "
            f"cannot load. {python_advice()}"
        )
