"""Put an export's files in place, without this machine's paths, and never over a file of the user's own."""

import filecmp
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbtrain.core import migrate
from nbtrain.core.errors import InputError, listing
from nbtrain.core.files import clear_abandoned, content_sample, give_usual_mode, read_json, scratch_beside, write_json
from nbtrain.models import bases
from nbtrain.models.bases import ADAPTER_CONFIG, OWN_COPY, base_of
from nbtrain.models.folders import CARDS, MANIFEST, RECORD

_MODEL_FILES = ("config.json", "generation_config.json", "*.safetensors", "*.index.json", "pytorch_model*.bin", "*.py")


def place_base(adapter: Path, target: Path, *, on_hub: bool) -> list[str]:
    """Have an adapter that will lie at `target` find a local base from there. Return what the user must know.

    The base goes inside it unless the two are in one project: a run may be deleted, and a hub has no other folders.
    """
    if not (base := Path(base_of(adapter).name)).is_absolute():
        return []
    is_in_a_run = any((parent / "run.json").exists() for parent in base.parents)
    is_near = not on_hub and not _is_above_projects(Path(os.path.commonpath([base, target])))
    if is_near and not is_in_a_run:
        relative, note = os.path.relpath(base, target), "so the two folders have to travel together"
    else:
        relative, note = OWN_COPY, "which is a copy, since no hub has that model"
        (adapter / OWN_COPY).mkdir()
        for path in {path for pattern in _MODEL_FILES for path in base.glob(pattern)}:
            shutil.copyfile(path, adapter / OWN_COPY / path.name)
    # peft's own classes look for a folder from where they are run.
    place = Path(os.path.normpath(target / relative))
    is_in_reach = not on_hub and not _is_above_projects(Path(os.path.commonpath([place, Path.cwd()])))
    name = os.path.relpath(place) if is_in_reach else relative
    write_json(adapter / ADAPTER_CONFIG, read_json(adapter / ADAPTER_CONFIG) | {"base_model_name_or_path": name})
    write_json(adapter / bases.RECORD, read_json(adapter / bases.RECORD) | {"name": relative, "relative": relative})
    return [f"Its base is the folder `{relative}`, {note}."]


def _is_above_projects(folder: Path) -> bool:
    """A way that leads through such a folder would spell out the home's name, or a whole path."""
    return folder in Path.home().parents or folder == Path(folder.anchor)


def drop_paths(folder: Path) -> None:
    """Libraries note in a model's settings where they loaded it from, and never read that back."""
    for path in folder.rglob("*config.json"):
        settings = read_json(path)
        if (cleaned := _without_paths(settings)) != settings:
            path.unlink()  # It may be a link to a run's own file.
            path.write_text(json.dumps(cleaned, indent=2, ensure_ascii=False), "utf-8")


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: _without_paths(item)
        for key, item in value.items()
        if not (key.endswith(("_path", "_file", "_dir", "_spm")) and isinstance(item, str) and Path(item).is_absolute())
    }


def export_target(path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        clear_abandoned(target)
    if target.exists() and (not target.is_dir() or (any(target.iterdir()) and not (target / MANIFEST).exists())):
        raise InputError(f"{target} already holds something that is not an export. Give a new or empty folder.")
    return target


@contextmanager
def replacing_export(
    target: Path, tell: Callable[[str], None], require_unneeded: Callable[[Sequence[Path]], None] = lambda paths: None
) -> Iterator[Path]:
    """Yield a scratch folder whose files replace the earlier export's. Those that the user added or changed stay."""
    scratch = scratch_beside(target)
    try:
        scratch.mkdir(parents=True)
        clear_abandoned(target.parent)
        yield scratch
        give_usual_mode(scratch)
        _move_in(scratch, target, tell, require_unneeded)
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


def _move_in(
    new: Path, target: Path, tell: Callable[[str], None], require_unneeded: Callable[[Sequence[Path]], None]
) -> None:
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
