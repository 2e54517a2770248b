"""What runs take on disk and still need outside it, and how they are removed."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, listing
from nbtrain.core.files import PARTIAL, clear_abandoned, discard, remove_folder
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.store import catalog, fingerprints
from nbtrain.kernels_support.store.folder import ACTIVE, REMOTE, RunFolder, located_options
from nbtrain.kernels_support.store.marks import MARKS, keep_marks
from nbtrain.models.bases import ADAPTER
from nbtrain.training.review import DECISIONS, keep_decisions

CACHES = ("tokens", "features", "translations")
"""The folders of .cache/ that can be made again. The hashes beside them cannot, once their files have been touched."""

_RUN_FILES = (
    *("inputs", "logs", "slurm", "stages", "run.json", "state.json", "alive.lock", "stop", "events.jsonl"),
    *("unused.json", "selection.json", REMOTE, ".remote", DECISIONS, MARKS, ".reserve", ".*.lock"),
)
_LEFTOVERS = (f".*{PARTIAL}", ".nbtrain-*", ".DS_Store", ".ipynb_checkpoints", ".nfs*")
_ENTRY = re.compile(r"\.?[0-9a-f]{20}([-.].*)?")


def require_unneeded(paths: Sequence[Path]) -> None:
    """Refuse if any of the user's runs needs one of these files."""
    for root in {catalog.runs_root(), *catalog.known_roots()} if paths else ():
        for folder, record in catalog.list_runs(root):
            for needed in _needed(folder):
                if any(needed in (path, path.parent) for path in paths):
                    raise InputError(
                        f"This would overwrite {needed}, which the run {record['name']} in {root} needs. "
                        "Write somewhere else, or delete that run first."
                    )


def model_folders(folder: RunFolder) -> dict[str, Path]:
    """Return the folders of the user's that a run took models from, by the input's name."""
    options = located_options(folder)
    names = (name for name, described in folder.record()["inputs"].items() if "weights" in described)
    return {name: Path(_value(options, name)) for name in names}


def still_loads(folder: RunFolder, name: str) -> bool:
    """Return whether a run will load this input's model again, once its stages have checkpoints of their own."""
    record = folder.record()
    is_adapter = any(folder.path.glob(f"stages/*/**/models/*/{ADAPTER}"))
    return name.startswith("reward") or is_adapter or get_engine(record["engine"]).has_base(record["options"])


def _needed(folder: RunFolder) -> Iterator[Path]:
    with suppress(InputError, KeyError, OSError):  # It has just been deleted, or is another version's.
        for stamp in (stamp for given in folder.record()["inputs"].values() for stamp in given.get("files", ())):
            yield fingerprints.locate(stamp, folder.path.parent).resolve()
        for name, path in model_folders(folder).items():
            if folder.state()["status"] != "done" or still_loads(folder, name):
                yield path.resolve()


def _value(options: dict[str, Any], name: str) -> str:
    """The name of one of several models under one flag ends in its number."""
    option, _, part = name.partition(".")
    return str(options[option][int(part)] if part else options[option])


def disk_use(*paths: Path) -> int:
    """A file with several names, as a model and its checkpoint have, counts once."""
    sizes = {}
    for top in paths:
        for path in [top] if top.is_file() else (Path(at, name) for at, _, names in os.walk(top) for name in names):
            with suppress(OSError):
                status = path.lstat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def remove(folder: RunFolder) -> None:
    with catalog.changing(folder.path.parent):
        name = folder.record()["name"]
        if folder.state()["status"] in ACTIVE:
            raise InputError(f"{name} is still going. Stop it first.")
        require_only_ours(folder)
        keep_decisions(folder.path)
        keep_marks(folder)
        remove_folder(folder.path)


def require_only_ours(folder: RunFolder) -> None:
    if theirs := sorted(_foreign(folder)):
        raise InputError(
            f"{folder.path} holds {listing(theirs)}, which is no part of the run. Move or delete it first."
        )


def _foreign(folder: RunFolder) -> Iterator[str]:
    """Yield what the user has put into a run's folder, or into the folders at its top."""
    record = folder.record()
    ours = {
        "": _RUN_FILES,
        "logs": ("*.log",),
        "inputs": tuple(pattern for name in record["inputs"] for pattern in (name, f"{name}.*")),
        "stages": tuple(stage["name"] for stage in record["stages"]),
    }
    for inside, patterns in ours.items():
        for path in (folder.path / inside).glob("*"):
            if not any(fnmatchcase(path.name, pattern) for pattern in (*patterns, *_LEFTOVERS)):
                yield str(path.relative_to(folder.path))


def cached(root: Path) -> list[Path]:
    return [path for kind in CACHES for path in (root / ".cache" / kind).glob("*") if _ENTRY.fullmatch(path.name)]


def clear_cache(root: Path) -> int:
    """Empty the cache, and return the bytes freed."""
    with catalog.changing(root):
        runs = catalog.list_runs(root)
        if going := [record["name"] for folder, record in runs if folder.state()["status"] in ACTIVE]:
            raise InputError(f"The cache is in use by {listing(going)}. Wait for that, or stop it.")
        for folder, _ in runs:
            clear_leftovers(folder)
        entries = cached(root)
        freed = disk_use(*entries)
        for entry in entries:
            remove_folder(entry)
        for emptied in [*{entry.parent for entry in entries}, root / ".cache"] if entries else ():
            with suppress(OSError):
                emptied.rmdir()
        return freed


def clear_leftovers(folder: RunFolder) -> None:
    """Remove what killed processes left half written. The run must have no workers."""
    inside = [path for part in ("stages", "inputs") for path in (folder.path / part).rglob(f".*{PARTIAL}")]
    for path in (*inside, *folder.path.glob(".nbtrain-*")):
        discard(path)
    for shared in (folder.path, *(folder.cache / kind for kind in CACHES)):
        clear_abandoned(shared)
