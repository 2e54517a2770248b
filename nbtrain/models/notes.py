"""nbtrain.json in a model's folder: what its engine needs besides the weights. Other libraries ignore it."""

from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json, write_json

FORMAT = 1
_FILE = "nbtrain.json"


def write_notes(folder: Path, engine: str, notes: dict[str, Any]) -> None:
    write_json(folder / _FILE, {"format": FORMAT, "engine": engine, **notes})


def read_notes(folder: Path, engine: str) -> dict[str, Any] | None:
    """None unless that engine wrote the folder."""
    notes: dict[str, Any] | None = read_json(folder / _FILE)
    if notes is None or notes.pop("engine", None) != engine:
        return None
    if notes.pop("format") > FORMAT:
        raise InputError(f"{folder} was written by a newer nbtrain. Upgrade nbtrain to use it.")
    return notes


def engine_of(folder: Path) -> str | None:
    engine: str | None = read_json(folder / _FILE, {}).get("engine")
    return engine
