"""Write an export over an earlier one, as Run All does, and never over anything else."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nbtrain.core.errors import InputError

_MANIFEST = ".nbtrain-files"


def export_target(path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser().resolve()
    if target.exists() and (not target.is_dir() or (any(target.iterdir()) and not (target / _MANIFEST).exists())):
        raise InputError(f"{target} already holds something that is not an export. Give a new or empty folder.")
    return target


@contextmanager
def replacing_export(target: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files replace the earlier export's. Files that the user added stay."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
            yield Path(scratch)
            _move_in(Path(scratch), target)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Give another folder.") from None


def _move_in(new: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    manifest = target / _MANIFEST
    old = manifest.read_text().splitlines() if manifest.exists() else []
    names = sorted(entry.name for entry in new.iterdir())
    for entry in target.iterdir():
        if entry.name in old and entry.is_dir():
            shutil.rmtree(entry)
        elif entry.name in old and entry.name not in names:
            entry.unlink()
    manifest.write_text("\n".join(names))
    for name in names:
        (new / name).replace(target / name)
