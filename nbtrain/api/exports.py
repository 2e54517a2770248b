"""Write an export over an earlier one, as Run All does, and never over anything else."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbtrain.core.errors import InputError, listing
from nbtrain.core.files import clear_abandoned, give_usual_mode, scratch_beside, write_bytes
from nbtrain.core.text import say

_MANIFEST = ".nbtrain-files"


def export_target(path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        clear_abandoned(target)
    if target.exists() and (not target.is_dir() or (any(target.iterdir()) and not (target / _MANIFEST).exists())):
        raise InputError(f"{target} already holds something that is not an export. Give a new or empty folder.")
    return target


@contextmanager
def replacing_export(target: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files replace the earlier export's. Files that the user added stay."""
    scratch = scratch_beside(target)
    try:
        scratch.mkdir(parents=True)
        clear_abandoned(target.parent)
        yield scratch
        give_usual_mode(scratch)
        _move_in(scratch, target)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Give another folder.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def is_theirs(path: Path) -> bool:
    """Whether the user put this file into an export, or into one of its models' folders."""
    for top in path.parents[:2]:
        if (top / _MANIFEST).exists():
            return path.exists() and str(path.relative_to(top)) not in (top / _MANIFEST).read_text("utf-8").splitlines()
    return False


def _move_in(new: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    manifest = target / _MANIFEST
    listed = set(manifest.read_text("utf-8").splitlines() if manifest.exists() else ())
    present, names = _files_in(target), _files_in(new)
    # The first manifests listed a subfolder as a whole, and do not say which of its files are ours.
    unsure = {name for name in present - listed if name.partition("/")[0] in listed}
    theirs = present - listed - unsure
    if in_the_way := sorted(theirs & {str(part) for name in names for part in (name, *Path(name).parents)}):
        raise InputError(
            f"This export would overwrite {listing(in_the_way)} in {target}, which the earlier one did not write. "
            "Move that away, or give another folder."
        )
    write_bytes(manifest, "\n".join(sorted(listed | names)).encode())  # Should this be killed, the next one tidies up.
    for name in (present & listed) - names:
        (target / name).unlink()
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (target / parent).rmdir()
    for path in sorted(new.rglob("*")):
        place = target / path.relative_to(new)
        place.mkdir(exist_ok=True) if path.is_dir() else path.replace(place)
    write_bytes(manifest, "\n".join(sorted(names)).encode())
    if kept := sorted(unsure - names):
        say(f"{target} still holds {listing(kept)}. If the earlier export wrote that and you did not, delete it.")


def _files_in(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}
