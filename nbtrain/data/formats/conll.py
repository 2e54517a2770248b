"""Tagged sentences with a token a line: CoNLL, and the CoNLL-U of Universal Dependencies."""

import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.data.encodings import open_text
from nbtrain.data.formats.reading import Reading

_TAG = re.compile(r"O|[BIESLUM]-\S+")
_PHRASES = re.compile(r".-(NP|VP|PP|ADJP|ADVP|SBAR|PRT)")
_HEAD_LINES = 2000

Sentence = list[list[str]]
_FIRST_WORD = re.compile(r"1(-\d+)?(\t[^\t]+){5}\t(\d+|_)(\t[^\t]+){3}")
_TAG_FIELDS = ("upos", "xpos", "deprel", "lemma")
_ENTITIES = "ner"
"""The column for the tags that a word's MISC field holds."""
_ENTITY_KEYS = ("NE", "NER", "ner", "name")


def is_conll(path: Path, encoding: str | None) -> bool:
    sentences = _head(path, encoding)
    if not (columns := _tag_columns(sentences)):
        return _has_bare_tags(sentences)
    first, rows = sentences[0][0], [row for sentence in sentences for row in sentence]
    is_table = len(sentences) == 1 and not _holds_tag(first, columns[-1])  # One block under a header.
    return not is_table and any(row[column] == "O" for row in rows for column in columns if len(row) >= -column)


def read_conll(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    """Read the columns `tokens` and `tags`.

    Any other column is read if it is asked for, as column1, column2 and so on.
    """
    if not (head := _head(path, reading.hints.encoding)):
        return
    width = len(head[0][0])
    tag = _entity_column(head)
    words = (column for column in range(width) if column != width + tag and not _is_numbering(head, column))
    token = next(words, 0)
    asked = {
        name.strip().lower(): int(match[1]) - 1
        for name in reading.known_columns
        if (match := re.fullmatch(r"column(\d+)", name.strip().lower())) and 0 < int(match[1]) <= width
    }
    others = [column for column in range(width) if column not in (token, width + tag, *asked.values())]
    reading.declared.skipped |= dict.fromkeys(f"column{column + 1}" for column in others)
    reading.declared.roles |= {"task": "ner", "text": "tokens", "label": "tags"}
    if (width > 2 or token) and not asked:
        reading.declared.note(
            f"{path.name}: the tokens are column {token + 1} and the tags column {width + tag + 1}. "
            f"To read others, give --text columnN or --label columnN, with N from 1 to {width}."
        )
    needed = max(token - tag if token < width + tag else width - 1, *asked.values(), 1)
    with open_text(path, reading.hints.encoding, newline=None) as file:
        for first_line, rows in _sentences(file):
            for number, row in enumerate(rows, first_line):
                if len(row) <= needed:
                    raise InputError(
                        f"{path}, line {number}: {' '.join(row)!r} has no tag. Each line holds a token and its tag."
                    )
            columns = {"tokens": token, "tags": tag, **asked}
            yield {name: [row[column].strip() for row in rows] for name, column in columns.items()}


def _sentences(lines: Iterator[str]) -> Iterator[tuple[int, Sentence]]:
    """Yield each sentence with the number of its first line."""
    rows: Sentence = []
    first = 0
    for number, line in enumerate(lines, 1):
        fields = line.rstrip().split("\t") if "\t" in line.strip() else line.split()
        is_comment = line.startswith(("# ", "#\t")) and not rows and not _TAG.fullmatch(fields[-1])
        if not fields or fields[0] == "-DOCSTART-" or is_comment:
            if rows:
                yield first, rows
            rows = []
        elif len(fields) > 1 or not line[0].isspace():  # A token that is itself white space carries nothing.
            first = first if rows else number
            rows.append(fields)
    if rows:
        yield first, rows


def _head(path: Path, encoding: str | None) -> list[Sentence]:
    with open_text(path, encoding, newline=None) as file:
        lines = islice(iter(lambda: file.readline(1000), ""), _HEAD_LINES)
        return [rows for _, rows in _sentences(lines)]


def _holds_tag(row: list[str], column: int) -> bool:
    return len(row) >= max(-column, 2) and bool(_TAG.fullmatch(row[column].strip()))


def _tag_columns(sentences: list[Sentence]) -> list[int]:
    """Count the tag columns from the right, since a token may hold a space."""
    rows = [row for sentence in sentences for row in sentence]
    columns = range(-min(len(rows[0]), 20), 0) if rows else ()
    return [column for column in columns if sum(_holds_tag(row, column) for row in rows) >= 0.9 * len(rows)]


def _has_bare_tags(sentences: list[Sentence]) -> bool:
    """Tags such as NOUN or PER show in the layout: even blocks of single words, with few names in the last column."""
    rows = [row for sentence in sentences for row in sentence]
    if len(sentences) < 3 or len(rows) < 2 * len(sentences):
        return False
    fitting = [row for row in rows if 1 < len(row) == len(rows[0]) and " " not in row[0] and row[-1] == row[-1].upper()]
    tags = {row[-1] for row in fitting}
    return len(fitting) > 0.95 * len(rows) and 1 < sum(map(str.isupper, tags)) <= len(tags) < min(len(rows) / 2, 100)


def _entity_column(sentences: list[Sentence]) -> int:
    """Return the last column of tags that holds neither phrases nor entities nested in those of the column before."""
    rows = [row for sentence in sentences for row in sentence]
    tagged = {
        column: {number: row[column] for number, row in enumerate(rows) if len(row) >= -column and row[column] != "O"}
        for column in _tag_columns(sentences)
    }
    columns = [
        column
        for column, tags in tagged.items()
        if sum(bool(_PHRASES.fullmatch(tag)) for tag in tags.values()) <= len(tags) / 2
    ] or list(tagged)
    while len(columns) > 1 and tagged[columns[-1]].keys() <= tagged[columns[-2]].keys():
        columns.pop()
    return columns[-1] if columns else -1


def _is_numbering(sentences: list[Sentence], column: int) -> bool:
    """Say whether it counts words or characters, or names the sentence or its document."""
    cells = [[row[column] for row in sentence if len(row) > column] for sentence in sentences]
    if all(re.fullmatch(r"\d+([-.]\d+)?", cell) for sentence in cells for cell in sentence):
        return True
    neighbours = [before == after for sentence in cells for before, after in pairwise(sentence)]
    return bool(neighbours) and all(neighbours)


def is_conllu(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding, newline=None) as file:
        lines = [line.strip() for line in islice(iter(lambda: file.readline(5000), ""), 500)]
    words = [line for line in lines if line and not line.startswith("#")]
    return "" in lines and bool(words) and bool(_FIRST_WORD.fullmatch(words[0]))


def read_conllu(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    """Read `tokens`, with `ner` if MISC holds entities and otherwise `upos`, and any other field that is asked for."""
    try:
        import conllu
        from conllu.exceptions import ParseException
    except ImportError:
        raise InputError(f"Reading {path} needs the conllu package: pip install conllu") from None
    count = 0
    with open_text(path, reading.hints.encoding, newline=None) as file:
        try:
            sentences = conllu.parse_incr(file)
            head = list(islice(sentences, 200))
            keys = {key for sentence in head for word in sentence for key in word.get("misc") or ()}
            entity_key = next((key for key in _ENTITY_KEYS if key in keys), None)
            label = _ENTITIES if entity_key else "upos"
            asked = [name for name in _TAG_FIELDS if name == label or name in map(str.lower, reading.known_columns)]
            _declare(path, reading, head, label, asked)
            for sentence in chain(head, sentences):
                count += 1
                # The other lines are contractions, whose words follow, and words that were left unsaid.
                words = [word for word in sentence if isinstance(word["id"], int)]
                record = {"tokens": [word["form"] for word in words]}
                record |= {name: [word[name] or "_" for word in words] for name in asked}
                if entity_key:
                    record[_ENTITIES] = [(word["misc"] or {}).get(entity_key) or "O" for word in words]
                yield record
        except (ParseException, KeyError) as error:
            raise InputError(
                f"{path} is not valid CoNLL-U, at or after sentence {count + 1} ({error}). "
                "Each word needs ten fields, with tabs between them."
            ) from None


def _declare(path: Path, reading: Reading, head: list[Any], label: str, asked: list[str]) -> None:
    fields = (
        name for sentence in head for word in sentence for name, value in word.items() if value not in (None, "_")
    )
    comments = (f"metadata.{name}" for sentence in head for name in sentence.metadata)
    read = ("id", "form", *asked, *(["misc"] if label == _ENTITIES else []))
    reading.declared.skipped |= {name: None for name in chain(fields, comments) if name not in read}
    reading.declared.roles |= {"task": "ner", "text": "tokens", "label": label}
    reading.declared.note(f"{path.name} is CoNLL-U. --label may be {label}, xpos or deprel.")
