"""Settle where a run's photos are, so that it knows them by their content and survives a move of the project."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.data.columns import match_column
from nbtrain.data.findings import Findings
from nbtrain.data.image_files import image_column
from nbtrain.data.reader import read_table
from nbtrain.data.sources import Source
from nbtrain.engines.base import MAPPED
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.tasks.photos import with_whole_paths
from nbtrain.engines.marked_split import with_parts

_QUICK_BYTES = 30 << 20


def with_photos_found(options: FinetuneOptions) -> FinetuneOptions:
    """Make each source a table whose images are bytes, or names that start from --images."""
    changes: dict[str, Any] = {}
    for name, source in _own_sources(options).items():
        table = read_table(source, options.read_hints, known_columns=options.named_columns)
        column = match_column(table.frame, str(options.image)) or image_column(table, None)
        role = "train" if name == "data" else name
        table = with_whole_paths(table, column, source, options.images or changes.get("images"), role=role)
        paths = [cell for cell in table.frame[column] if isinstance(cell, str)]
        if paths and not changes.get("images"):
            changes["images"] = os.path.commonpath([Path(path).parent for path in paths])
        names = [
            os.path.relpath(one, changes["images"]) if isinstance(one, str) else one for one in table.frame[column]
        ]
        frame = table.frame.assign(**{column: pd.Series(names, dtype=object).array})
        changes[name] = Source(source.name, frame=frame.rename(columns={column: str(options.image)}))
    changes |= {name: None for name in MAPPED[1:] if getattr(getattr(options, name), "part", None)}
    return with_parts(dataclasses.replace(options, **changes), Findings())


def photo_files(options: FinetuneOptions) -> dict[str, dict[str, int]]:
    """Return each source's image files that exist, with their sizes."""
    found = {}
    for name, source in _own_sources(options).items() if options.image and options.images else ():
        assert source.frame is not None
        paths = (Path(str(options.images), cell) for cell in source.frame[options.image] if isinstance(cell, str))
        if sizes := {os.path.normpath(path): path.stat().st_size for path in paths if path.is_file()}:
            found[name] = sizes
    return found


def are_quick_to_read(options: FinetuneOptions) -> bool:
    """Say whether all the photos can be decoded while the user waits."""
    frames = (source.frame for source in _own_sources(options).values() if source.frame is not None)
    held = sum(len(cell) for frame in frames for cell in frame[options.image] if isinstance(cell, bytes))
    return held + sum(sum(sizes.values()) for sizes in photo_files(options).values()) <= _QUICK_BYTES


def _own_sources(options: FinetuneOptions) -> dict[str, Source]:
    """Return DATA whole, and any --eval and --test that are no part of it."""
    sources = {name: source for name in MAPPED if isinstance(source := getattr(options, name), Source)}
    whole = options.data.part.whole if options.data.part else options.data
    return {"data": whole} | {name: source for name, source in sources.items() if not source.part}
