"""nbtrain.json in a model's folder: what its engine needs besides the weights. Other libraries ignore it."""

from pathlib import Path
from typing import Any

from nbtrain.core import migrate
from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json, write_json

_FILE = "nbtrain.json"


def write_notes(folder: Path, engine: str, notes: dict[str, Any]) -> None:
    write_json(folder / _FILE, {"format": migrate.NOTES_FORMAT, "engine": engine, **notes})


def read_notes(folder: Path, engine: str) -> dict[str, Any] | None:
    """None unless that engine wrote the folder."""
    notes: dict[str, Any] | None = read_json(folder / _FILE)
    if notes is None or notes.pop("engine", None) != engine:
        return None
    if (format := notes.pop("format")) > migrate.NOTES_FORMAT:
        raise InputError(f"{folder} was written by a newer nbtrain. Upgrade nbtrain to use it.")
    return migrate.model_notes(engine, notes, format)


def renew_notes(folder: Path) -> None:
    """Write a copied model's notes again, so that they hold nothing that today's would not."""
    if engine := engine_of(folder):
        write_notes(folder, engine, read_notes(folder, engine) or {})


def engine_of(folder: Path) -> str | None:
    engine: str | None = read_json(folder / _FILE, {}).get("engine")
    return engine
