"""Take this machine's paths out of an export. They name the user, and mean nothing where the export goes."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from nbtrain.core.files import read_json, write_json
from nbtrain.models.bases import ADAPTER_CONFIG, OWN_COPY, RECORD, base_of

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
    write_json(adapter / RECORD, read_json(adapter / RECORD) | {"name": relative, "relative": relative})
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
