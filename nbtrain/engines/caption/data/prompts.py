"""The column that gives each image its own prompt, as in visual question answering."""

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.captions import FIRST_PROMPT, PROMPT_NAMES, Captions
from nbtrain.data.tables.columns import find_column, match_column, quoted
from nbtrain.data.tables.table import Table
from nbtrain.data.values import as_texts, is_blank
from nbtrain.engines.caption.options import CaptionOptions

_SHORT_WORDS = 3


def with_prompts(
    frame: pd.DataFrame, captions: Captions, options: CaptionOptions, chosen: str | None, *, is_first: bool
) -> tuple[pd.DataFrame, str | None]:
    """The frame with `prompt`, and the user's name for that column. Later sources follow what the first `chose`."""
    column = options.prompt_column if is_first else chosen
    if column is None and is_first and options.prompt is None:
        found = [name for wanted in (*PROMPT_NAMES, FIRST_PROMPT) if (name := match_column(frame, wanted))]
        if len(found) > 1:
            raise InputError(
                f"{captions.name} has the columns {listing(found)}. Say which holds the prompts, as in "
                f"--prompt-column {quoted(found[0])}, or give one --prompt for all images."
            )
        column = next(iter(found), None)
    if column is None:
        return frame, None
    if captions.columns and captions.columns[1].casefold() == column.casefold():
        raise InputError(f"{column} cannot hold both the prompts and the answers. Name the answers with --text.")
    return frame.assign(prompt=read_prompts(Table(captions.name, frame), column)), column


def read_prompts(table: Table, column: str) -> list[str]:
    """A run's own rows have them under `prompt`."""
    name = match_column(table.frame, column) or match_column(table.frame, "prompt")
    cells = table.frame[name or find_column(table, column, "--prompt-column")]
    if (blank := is_blank(cells)).any():
        raise InputError(
            f"{table.name} has no {column} in the rows {listing(cells.index[blank].unique())}. "
            "Fill them in or drop them."
        )
    return [text.strip() for text in as_texts(cells)]


def are_short_answers(captions: pd.Series) -> bool:
    """Whether exact match is the measure for them."""
    return bool(pd.Series([len(text.split()) for text in as_texts(captions[:5000])]).median() <= _SHORT_WORDS)
