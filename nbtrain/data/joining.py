"""Join several columns into one prompt, such as a passage, a question and its options."""

import json
import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.columns import Table, find_column, match_column, named_as, quoted, split_names
from nbtrain.data.kinds import spread
from nbtrain.data.values import as_plain, is_missing, is_nested, parse_list, printed

_BEFORE = ("body", "passage", "paragraph", "article", "story", "background", "scenario", "premise")
_OPTIONS = ("options", "choices", "answer_choices", "endings")
_ONE_OPTION = re.compile(r"(?i)(?:(?:option|choice|op|answer)[\W_]?)?([a-j])|(?:option|choice|ending|sol)[\W_]?(\d)")
_HAS_MARK = re.compile(r"\(?\w ?[.):]")
_NO_PART_OF_A_PROMPT = re.compile(
    r"(?i)solution|rational|explan|reason|(^|_)cot|thought|think|critique|feedback|answer|respon|reply|output|"
    r"completion|reference|target|label|chosen|rejected|generat|source|url|categor|topic|subject|note|comment|meta"
)


def prompt_columns(table: Table, prompt: str, unread: Sequence[str], flag: str) -> list[str]:
    """Return the columns that make a whole prompt, in order. Ask about other text that nothing would read."""
    frame = table.frame
    is_filled = [name for name in unread if is_missing(frame[name]).mean() < 0.5]
    lettered = [name for name in is_filled if _ONE_OPTION.fullmatch(name)]
    options = named_as(is_filled, _OPTIONS)[:1] or lettered * (len(lettered) > 1)
    fresh = [name for name in is_filled if not _repeats(frame[name], frame[prompt])]
    names = [*named_as(fresh, _BEFORE), prompt, *(name for name in options if name in fresh)]
    others = [name for name in fresh if name not in names and not _NO_PART_OF_A_PROMPT.search(name)]
    if doubted := [name for name in table.texts(others) if _is_varied(frame[name])]:
        whole = [name for name in frame.columns if name in (*doubted, *names)]
        raise InputError(
            f"{table.name}: nothing would read the text in {listing(doubted)}. If the prompt needs it, add "
            f"{flag} {quoted(*whole)}. If not, add {flag} {quoted(*names)}."
        )
    return names


def are_options(name: str) -> bool:
    return name.casefold() in _OPTIONS


def with_joined(table: Table, names: str, flag: str) -> tuple[Table, list[str]]:
    """Return the table with the column `names`, if that is a,b, and the columns that it is made of."""
    if "," not in names or match_column(table.frame, names):
        return table, []
    parts = [find_column(table, name, flag) for name in split_names(table.frame, names)]
    written, has_question = table.as_written(parts), not all(map(_ONE_OPTION.fullmatch, parts))
    columns = [
        [_as_part(name if has_question else "", as_plain(cell)) for cell in written[name].tolist()] for name in parts
    ]
    texts = pd.Series(["\n".join(filter(None, row)) for row in zip(*columns, strict=True)], dtype=object)
    return Table(
        table.name, table.frame.assign(**{names: texts.array}), table.whole, table.declared, table.written
    ), parts


def _as_part(name: str, cell: Any) -> str:
    """Options get letters unless they have their own, so that a reply can name one."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        cell = next(iter(parse_list(f"[{cell}]") or [cell])) if cell[0] == "{" else parse_list(cell) or cell
    if cell is None:
        return ""
    if isinstance(cell, Mapping) and are_options(name):
        pairs = zip(cell["label"], cell["text"], strict=False) if cell.keys() == {"label", "text"} else cell.items()
        return "\n".join(f"{mark}. {text}" for mark, text in pairs)
    if is_nested(cell):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, list):
        items = [str(item).strip() for item in cell]
        needs_marks = are_options(name) and len(items) <= 26 and not all(map(_HAS_MARK.match, items))
        return "\n".join(map("{}. {}".format, ascii_uppercase, items) if needs_marks else items)
    option = _ONE_OPTION.fullmatch(name)
    return f"{(option[1] or option[2]).upper()}. {str(cell).strip()}" if option else str(cell).strip()


def _repeats(column: pd.Series, prompts: pd.Series) -> bool:
    """Say whether one of the two mostly holds the other, as a prompt in some model's template does."""
    pairs = list(zip(printed(column.iloc[:200]), printed(prompts.iloc[:200]), strict=True))
    within = sum(prompt.strip() in text or (len(text) > 15 and text.strip() in prompt) for text, prompt in pairs)
    return within > len(pairs) / 2


def _is_varied(column: pd.Series) -> bool:
    sample = printed(spread(column))
    return len(set(sample)) > max(len(sample) / 10, min(5, len(sample) / 2))
