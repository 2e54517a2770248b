"""What runs take on disk, and removing it. The runs may lie in a home folder, so only what is known as ours goes."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from nbtrain.core.errors import InputError, listing
from nbtrain.core.files import PARTIAL, clear_abandoned, discard, remove_folder
from nbtrain.kernels_support.store import catalog
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.kernels_support.store.marks import MARKS, keep_marks
from nbtrain.training.review import DECISIONS, keep_decisions

CACHES = ("tokens", "features", "translations")
"""The folders of .cache/ that can be made again. The hashes beside them cannot, once their files have been touched."""

_RUN_FILES = (
    *("inputs", "logs", "slurm", "stages", "run.json", "state.json", "alive.lock", "stop", "events.jsonl"),
    *("unused.json", "selection.json", DECISIONS, MARKS, ".reserve", ".*.lock"),
)
_LEFTOVERS = (f".*{PARTIAL}", ".nbtrain-*", ".DS_Store", ".ipynb_checkpoints", ".nfs*")
_ENTRY = re.compile(r"\.?[0-9a-f]{20}([-.].*)?")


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
        if theirs := sorted(_foreign(folder)):
            raise InputError(
                f"{folder.path} holds {listing(theirs)}, which is no part of the run. Move or delete it first."
            )
        keep_decisions(folder.path)
        keep_marks(folder)
        remove_folder(folder.path)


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
    """Returns the bytes freed."""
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
    """What killed processes left half written. The run must have no workers."""
    inside = [path for part in ("stages", "inputs") for path in (folder.path / part).rglob(f".*{PARTIAL}")]
    for path in (*inside, *folder.path.glob(".nbtrain-*")):
        discard(path)
    for shared in (folder.path, *(folder.cache / kind for kind in CACHES)):
        clear_abandoned(shared)
