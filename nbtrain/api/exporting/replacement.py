"""Write an export over an earlier one, as Run All does, and never over the user's files or what a run needs."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbtrain.core import migrate
from nbtrain.core.errors import InputError, listing
from nbtrain.core.files import clear_abandoned, content_sample, give_usual_mode, scratch_beside, write_json
from nbtrain.kernels_support.store.dependants import require_unneeded
from nbtrain.models.exports.record import CARDS, MANIFEST, RECORD


def export_target(path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        clear_abandoned(target)
    if target.exists() and (not target.is_dir() or (any(target.iterdir()) and not (target / MANIFEST).exists())):
        raise InputError(f"{target} already holds something that is not an export. Give a new or empty folder.")
    return target


@contextmanager
def replacing_export(target: Path, tell: Callable[[str], None]) -> Iterator[Path]:
    """Yield a scratch folder whose files replace the earlier export's. Those that the user added or changed stay."""
    scratch = scratch_beside(target)
    try:
        scratch.mkdir(parents=True)
        clear_abandoned(target.parent)
        yield scratch
        give_usual_mode(scratch)
        _move_in(scratch, target, tell)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Give another folder.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def is_theirs(path: Path) -> bool:
    """Return whether the user put this file into an export or one of its models' folders, or has changed it."""
    top = next((parent for parent in path.parents[:2] if (parent / MANIFEST).exists()), None)
    return bool(top and path.exists() and not _is_as_written(top, str(path.relative_to(top)), _read_manifest(top)))


def _read_manifest(folder: Path) -> dict[str, list[str]]:
    """A file has two digests while it is being replaced."""
    return migrate.export_manifest(folder / MANIFEST) if (folder / MANIFEST).exists() else {}


def _is_as_written(folder: Path, name: str, written: dict[str, list[str]]) -> bool:
    return name in written and (folder / name).is_file() and content_sample(folder / name) in written[name]


def _move_in(new: Path, target: Path, tell: Callable[[str], None]) -> None:
    target.mkdir(exist_ok=True)
    written, present = _read_manifest(target), _files_in(target)
    digests = {name: content_sample(new / name) for name in _files_in(new)}
    ours = {name for name in present if _is_as_written(target, name, written)}
    same = {name for name in present & digests.keys() if filecmp.cmp(new / name, target / name, shallow=False)}
    # A manifest that lists a subfolder as a whole does not say which of its files are ours.
    unsure = {name for name in present - written.keys() if name.partition("/")[0] in written}
    theirs = present - ours - unsure - same
    # An edit stands where this export would only put back what was edited. No program reads a card.
    edits = {
        name for name in theirs & digests.keys() if digests[name] in written.get(name, ()) or Path(name).name in CARDS
    }
    needed = {str(part) for name in digests for part in (name, *Path(name).parents)}
    if in_the_way := sorted((theirs - edits) & needed):
        raise InputError(
            f"This export would overwrite {listing(in_the_way)} in {target}, which you have added or changed. "
            "Move that away, or give another folder."
        )
    moved, removed = digests.keys() - same - edits, ours - digests.keys()
    changing = [name for name in (moved & present) | removed if Path(name).name not in (RECORD, *CARDS)]
    require_unneeded([target / name for name in changing])

    during = {name: [content_sample(target / name)] for name in ours}
    during |= {name: [*during.get(name, ()), digest] for name, digest in digests.items()}
    write_json(target / MANIFEST, during)  # Should this be killed, the next one tidies up.
    for name in removed:
        (target / name).unlink()
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (target / parent).rmdir()
    for path in sorted(new.rglob("*")):
        if path.is_dir():
            (target / path.relative_to(new)).mkdir(exist_ok=True)
        elif str(path.relative_to(new)) in moved:
            path.replace(target / path.relative_to(new))
    write_json(target / MANIFEST, {name: [digests[name]] for name in sorted(digests)})
    if kept := sorted(name for name in edits if Path(name).name not in CARDS):
        tell(f"Your changes to {listing(kept)} are kept. The check ran without them.")
    if left := sorted(unsure - digests.keys()):
        tell(f"{target} still holds {listing(left)}. If the earlier export wrote that and you did not, delete it.")


def _files_in(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}
