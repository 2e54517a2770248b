"""Tagged sentences with a token a line: CoNLL, and the CoNLL-U of Universal Dependencies."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.data.encodings import open_text
from nbtrain.data.formats.reading import Reading

_TAG = re.compile(r"O|[BIESLUM]-\S.*")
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
    width = _usual_width(head)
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
    with open_text(path, reading.hints.encoding, newline=None) as file:
        for first_line, rows in _sentences(file):
            rows = [_with_spaces_inside(row, width, token) for row in rows]
            for number, row in enumerate(rows, first_line):
                if len(row) != max(width, 2):
                    problem = "has no tag" if len(row) < 2 else f"has {len(row)} fields, and its neighbours {width}"
                    raise InputError(
                        f"{path}, line {number}: {' '.join(row)!r} {problem}. Each line holds a token and its tag."
                    )
            columns = {"tokens": token, "tags": tag, **asked}
            yield {name: [row[column].strip() for row in rows] for name, column in columns.items()}


def _usual_width(sentences: list[Sentence]) -> int:
    """Lines that are tagged O have no space inside their tag, so they count first."""
    rows = [row for sentence in sentences for row in sentence]
    return Counter(map(len, [row for row in rows if row[-1] == "O"] or rows)).most_common(1)[0][0]


def _with_spaces_inside(row: list[str], width: int, token: int) -> list[str]:
    """Join the fields that a space inside the last tag, or inside the token, has parted."""
    if (extra := len(row) - width) <= 0:
        return row
    tagged = [place for place, field in enumerate(row) if _TAG.fullmatch(field)]
    if tagged[-1:] == [width - 1] and row[width - 1] != "O":
        return [*row[: width - 1], " ".join(row[width - 1 :])]
    if tagged[-1:] == [len(row) - 1] and tagged[0] > token + extra:
        return [*row[:token], " ".join(row[token : token + extra + 1]), *row[token + extra + 1 :]]
    return row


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
        head = [rows for _, rows in _sentences(lines)]
    width = _usual_width(head) if head else 0
    return [[_with_spaces_inside(row, width, 0) for row in rows] for rows in head]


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
