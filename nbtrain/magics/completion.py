"""Tab completion of flags, their values, a frame's columns and run names."""

import re
from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbtrain.core.option_types import Switch
from nbtrain.data.tables.columns import quoted
from nbtrain.engines.registry import engine_names
from nbtrain.kernels_support.store import catalog
from nbtrain.magics.commands import RUNS_ACTIONS, magic_options

_MAGIC = re.compile(r"\s*(?:[\w.]+\s*=\s*)?%%?(\w+)\s(.*)", re.DOTALL)


def candidates(cell_so_far: str, namespace: Mapping[str, Any]) -> tuple[str, list[str]]:
    """The word being typed, and what it could become. None of ours leaves the field to IPython."""
    match = _MAGIC.fullmatch(cell_so_far if cell_so_far.lstrip().startswith("%%") else cell_so_far.rpartition("\n")[2])
    if not match:
        return "", []
    *before, word = re.split(r"\s+", match[2].lstrip())
    return word, [choice for choice in _choices(match[1], before, word, namespace) if choice.startswith(word)]


def _choices(magic: str, before: list[str], word: str, namespace: Mapping[str, Any]) -> list[str]:
    if magic == "runs":
        return (
            [record["name"] for _, record in catalog.list_runs(catalog.runs_root())] if before else list(RUNS_ACTIONS)
        )
    if magic == "sweep":
        return (
            [*_choices(before[0], before[1:], word, namespace), *["--over"] * word.startswith("-")]
            if before
            else engine_names()
        )
    if magic not in engine_names():
        return []
    options = magic_options(magic)
    if word.startswith("-"):
        switches = [
            option for option in options.values() if isinstance(option.type, Switch) and option.default is not False
        ]
        return [
            *(option.flag for name, option in options.items() if name != "data"),
            *(f"--no-{option.flag[2:]}" for option in switches),
            "--help",
        ]
    option = options.get(before[-1].lstrip("-").replace("-", "_")) if before else options["data"]
    if option is None or (option.name == "data" and not word.startswith("sample")):
        return []
    if option.type.metavar.startswith("COLUMN") and isinstance(frame := namespace.get(before[0]), pd.DataFrame):
        return [quoted(str(column)) for column in frame.columns]
    return (
        []
        if option.type.metavar.startswith("DATA") and not word.startswith("sample")
        else list(option.type.suggestions())
    )
