"""A project that was moved or copied takes its folders of images and models along."""

import os
from pathlib import Path
from typing import Any

from nbtrain.kernels_support.store.folder import RunFolder


def located_options(folder: RunFolder) -> dict[str, Any]:
    """The stored options, with each folder where it lies now in relation to the run, if there is one there."""
    record, root = folder.record(), folder.path.parent
    options: dict[str, Any] = record["options"]
    if (old_root := record["root"]) == str(root):
        return options

    def located(name: str, value: Any) -> Any:
        described = record["inputs"].get(name, {})
        if "parts" in described:
            return [located(f"{name}.{number}", part) for number, part in enumerate(value)]
        is_model = described and described.keys() <= {"key", "weights"}
        if not value or not (is_model or name.endswith("images")):
            return value
        beside = os.path.normpath(root / os.path.relpath(value, old_root))
        return beside if Path(beside).is_dir() else value

    return {name: located(name, value) for name, value in options.items()}


def settle(folder: RunFolder) -> None:
    """Record where things lie now. The caller holds `catalog.changing`."""
    folder.update_record(options=located_options(folder), root=str(folder.path.parent))


def resolved_options(folder: RunFolder) -> dict[str, Any]:
    """With the defaults that the stages have settled."""
    options = located_options(folder)
    for stage in folder.record()["stages"]:
        options |= folder.resolved(stage["name"])
    return options
