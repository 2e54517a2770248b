"""Where runs live, and how to find one by name."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.files import clear_abandoned, digest, locked, state_folder, write_bytes
from nbtrain.kernels_support.store.folder import RunFolder


def runs_root() -> Path:
    if chosen := os.environ.get("NBTRAIN_DIR"):
        return Path(chosen).expanduser().resolve()
    return Path.cwd() / "nbtrain_runs"


@contextmanager
def changing(root: Path) -> Iterator[None]:
    """Hold while creating, starting, renaming or removing a run, so that two kernels never do so at once."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        if not (root / ".gitignore").exists() and not any(root.iterdir()):
            (root / ".gitignore").write_text("*\n")
        with locked(root / ".lock"):
            clear_abandoned(root)
            yield
    except OSError as error:
        raise InputError(
            f"Runs cannot be written to {root}: {error.strerror}. Free some space, "
            "or set NBTRAIN_DIR to another folder."
        ) from error


def list_runs(root: Path) -> list[tuple[RunFolder, dict[str, Any]]]:
    """Return each readable run with its record, oldest first."""
    found = []
    for folder in _folders(root):
        with suppress(ValueError, KeyError, OSError):
            found.append((folder, folder.record()))
    return sorted(found, key=lambda run: (run[1]["created"], run[0].path.name))


def find_run(name: str | os.PathLike[str]) -> RunFolder:
    """Find a run by name, by its folder's name, or by path."""
    root = runs_root()
    runs = list_runs(root)
    if isinstance(name, str) and (
        named := [folder for folder, record in runs if name in (record["name"], folder.path.name)]
    ):
        if len(named) > 1:
            raise InputError(
                f"{len(named)} runs in {root} answer to {name}, as a run and its copy do. "
                f"Give one's folder instead: {listing(folder.path for folder in named)}."
            )
        return named[0]
    if (folder := RunFolder(Path(name).expanduser().resolve())).exists():
        folder.record()
        return folder
    names = [record["name"] for _, record in reversed(runs)]
    known = f"The runs there: {listing(names)}." if names else "There are no runs there."
    raise InputError(f"There is no run {name} in {root}.{did_you_mean(str(name), names)} {known}")


def opening_code(folder: RunFolder, *, by_name: bool = True) -> str:
    """Return a Python expression for the run: by its name where that finds it from here, and else by its folder."""
    name = folder.record()["name"] if by_name else str(folder.path)
    try:
        is_found = not by_name or find_run(name) == folder
    except InputError:
        is_found = False
    return f"nbtrain.open_run({json.dumps(name if is_found else str(folder.path), ensure_ascii=False)})"


def free_name(stem: str, taken: set[str]) -> str:
    numbers = [int(match[1]) for name in taken if (match := re.fullmatch(re.escape(stem) + r"-(\d{1,9})", name))]
    return f"{stem}-{max(numbers, default=0) + 1}"


def give_name(folder: RunFolder, name: str) -> str | None:
    """Name a run. If another had the name, it gets a suffix, which is returned."""
    others = [(other, record) for other, record in list_runs(folder.path.parent) if other != folder]
    moved = None
    for other, record in others:
        if record["name"] == name:
            moved = free_name(name, {record["name"] for _, record in list_runs(folder.path.parent)})
            other.update_record(name=moved)
    if folder.record()["name"] != name:
        folder.update_record(name=name)
    return moved


def remember_root(root: Path) -> None:
    """Add to the user's index, through which the Jupyter server finds runs. Training does not depend on it."""
    with suppress(OSError):
        entry = _index() / digest(str(root))
        if not entry.exists():
            entry.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(entry, os.fsencode(root))


def known_roots() -> list[Path]:
    return [Path(os.fsdecode(entry.read_bytes())) for entry in _index().glob("[0-9a-f]*")]


def find_by_id(run_id: str) -> RunFolder | None:
    return next(
        (folder for root in known_roots() for folder in _folders(root) if folder.id == run_id and folder.exists()), None
    )


def _folders(root: Path) -> list[RunFolder]:
    try:
        return [RunFolder(path) for path in root.iterdir() if not path.name.startswith(".")]
    except OSError:
        return []


def _index() -> Path:
    return state_folder() / "roots"
