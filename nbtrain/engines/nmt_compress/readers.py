"""Sentence pairs from one file a language, from Tatoeba's lists, or from any table."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, UnknownLayout, counted, listing
from nbtrain.core.text import shortened
from nbtrain.data.columns import VERDICT, Table, by_role, find_column, has_verdicts, match_column, quoted, unused_fields
from nbtrain.data.encodings import encoding_notes, open_text
from nbtrain.data.formats.reading import Declared
from nbtrain.data.languages import is_chinese, language_code
from nbtrain.data.limits import check_fits
from nbtrain.data.mapping import with_map
from nbtrain.data.reader import TableReader, read_table
from nbtrain.data.sources import Data, DataOrFraction, Named, ReadHints, Source, refuse_mixed_splits, suffix_of
from nbtrain.engines.nmt_compress import subtitles

_WRAPPERS = re.compile(r"(\.(xml|sgm|txt|srt))?(\.gz)?$", re.IGNORECASE)
_LANGUAGE_CODE = re.compile(r"(?!dev|val|tst|old|new|all)[a-z]{2,3}([-_]\w{2,4})?|source|target")
_NOT_LANGUAGES = {
    *("csv", "tsv", "json", "jsonl", "parquet", "xlsx", "txt", "md", "xml", "gz", "zip", "ipynb", "py"),
    *("tmx", "xlf", "xliff", "po", "srt"),
}
_TALK_METADATA = re.compile(
    r"\s*</?(url|keywords|speaker|talkid|title|description|reviewer|translator|doc|transcript)\b"
)
_SEGMENT = re.compile(r"<seg\b[^<>]*?(?:/>|>(.*?)(?:</seg>|(?=<seg\b)|\Z))", re.DOTALL)
_ENTITY = re.compile(r"&(amp|lt|gt|quot|apos|#\d{1,7}|#x[0-9a-fA-F]{1,6});")
_ENTITIES = {"amp": "&", "lt": "<", "gt": ">", "quot": '"', "apos": "'"}
_FEWEST_JUDGED = 10
_CREDIT = re.compile(r"\tCC[- ]?(BY|0)[^\t]*$")


class ParallelData(Data):
    """Also a prefix that the languages' files share, as multi30k/train does."""

    def convert(self, value: Any) -> Any:
        given = value.value if isinstance(value, Named) else value
        if isinstance(given, str | os.PathLike) and (sides := _files_of_prefix(str(given))):
            return Source(str(given), paths=sides)
        return super().convert(value)

    def names_files(self, word: str) -> bool:
        return super().names_files(word) or bool(_files_of_prefix(word))


class ParallelDataOrFraction(ParallelData, DataOrFraction):
    pass


def _files_of_prefix(prefix: str) -> tuple[Path, ...]:
    path = Path(prefix).expanduser().absolute()
    if not prefix or prefix.startswith(("sample:", "hf://")) or len(path.name) > 250:
        return ()
    if path.is_file():
        if not (side := _side_of(path)) or not _LANGUAGE_CODE.fullmatch(side[1]):
            return ()
        path = path.with_name(side[0])
    patterns = [glob.escape(str(path)) + ".*", f"{path}.*", str(path)]
    for pattern in [glob.escape(str(path)) + "/*"] if path.is_dir() else patterns:
        files = [Path(name) for name in sorted(glob.glob(pattern))]  # noqa: PTH207
        sides = {file: side for file in files if file.is_file() and (side := _side_of(file))}
        # train.de-en.de belongs to the prefix train only if there is no plain train.de.
        sides = {file: side for file, side in sides.items() if side[0] == path.name} or sides
        if len({stem for stem, _ in sides.values()}) < len(sides):
            refuse_mixed_splits(path.parent, {file.with_name(stem) for file, (stem, _) in sides.items()})
            return tuple(sides)
    return ()


def _side_of(path: Path) -> tuple[str, str] | None:
    """Return the prefix and the language of a file such as train.en or dev.en-de.de.xml."""
    stem, _, language = _WRAPPERS.sub("", path.name).rpartition(".")
    return (stem, language) if stem and language.lower() not in _NOT_LANGUAGES else None


def _sides(source: Source) -> dict[tuple[Path, str], dict[str, Path]]:
    """Return each prefix's files by language. Empty if the source is a table."""
    prefixes: dict[tuple[Path, str], dict[str, Path]] = defaultdict(dict)
    for path in source.paths:
        if side := _side_of(path):
            prefixes[path.parent, side[0]][side[1]] = path
    return prefixes if any(len(files) > 1 for files in prefixes.values()) else {}


@dataclass
class Pairs:
    frame: pd.DataFrame
    """With the columns src and tgt, and whatever else a table had."""
    src: str
    tgt: str
    notes: list[str]
    unused: list[str] = field(default_factory=list)
    table: Table | None = None


def read_pairs(
    source: Source, src: str | None, tgt: str | None, hints: ReadHints, most_rows: int | None = None
) -> Pairs:
    """A side that is not named is inferred. With `most_rows`, line counts are not compared."""
    notes: list[str] = []
    if prefixes := _sides(source):
        if most_rows is None:
            check_fits(source.name, source.size)
        src, tgt = _direction(source, prefixes, src, tgt)
        parts = [_read_sides(files, src, tgt, hints.encoding, most_rows) for files in prefixes.values()]
        notes = encoding_notes([files[side] for files in prefixes.values() for side in (src, tgt)], hints.encoding)
        if not source.map:
            return Pairs(pd.concat(parts, ignore_index=True), src, tgt, notes)
        source = with_map(Source(source.name, frame=pd.concat(parts, ignore_index=True)), source.map, notes)
    table = _tatoeba(source, hints, most_rows) or read_table(
        source, replace(hints, tabular=True), known_columns=filter(None, (src, tgt)), most_rows=most_rows
    )
    outer, table = unused_fields(table, ()), _unnested(table)
    columns = _columns(table, src, tgt, source)
    src, tgt = src or columns[0], tgt or columns[1]
    written = table.as_written(columns)
    others = table.frame.drop(columns=[*columns, src, tgt], errors="ignore")
    frame = pd.DataFrame({src: written[columns[0]].to_numpy(), tgt: written[columns[1]].to_numpy()})
    frame = pd.concat([frame, others.reset_index(drop=True)], axis=1).set_axis(table.frame.index)
    unused = unused_fields(table, [*columns, VERDICT if has_verdicts(table.frame) else None])
    return Pairs(
        frame,
        src,
        tgt,
        [*notes, *table.notes],
        [name if name in outer else f"translation.{name}" for name in unused],
        table,
    )


def read_sentences(source: Source, src: str, hints: ReadHints) -> pd.Series:
    """Return the source side alone, for translating. Blank lines keep their place."""
    if files := _sentence_files(source, src, hints):
        return pd.Series([line for path in files for line in _sentences(path, hints.encoding)], dtype=object)
    table = _tatoeba(source, hints, None) or read_table(source, hints, known_columns=[src])
    table = _unnested(table)
    alone = table.frame.columns[0] if table.frame.shape[1] == 1 else None
    name = _language_column(table.frame, src) or alone or _columns(table, src, None, source)[0]
    return table.as_written([name])[name]


def sentence_chunks(source: Source, src: str, hints: ReadHints, rows: int) -> Iterator[pd.DataFrame]:
    """Return tables from which `read_sentences` takes the same sentences, so that any number can be translated."""
    if files := _sentence_files(source, src, hints):
        lines = (line for path in files for line in _sentences(path, hints.encoding))
        while batch := list(islice(lines, rows)):
            yield pd.DataFrame({src: batch}, dtype=object)
    elif _tatoeba(source, hints, 0):
        yield read_sentences(source, src, hints).to_frame(src)
    else:
        yield from TableReader(source, hints, (src,), exact=True).chunks(rows)


def _sentence_files(source: Source, src: str, hints: ReadHints) -> list[Path]:
    files = [sides[src] for sides in _sides(source).values() if src in sides]
    return files or (list(source.paths) if all(_is_running_text(path, hints) for path in source.paths) else [])


def _is_running_text(path: Path, hints: ReadHints) -> bool:
    if hints.sep or not (_side_of(path) or path.suffix.lower() in (".txt", ".xml", "")):
        return False
    lines = list(islice(_sentences(path, hints.encoding), 50))
    return sum("\t" in line for line in lines) <= len(lines) / 2


def _direction(
    source: Source, prefixes: Mapping[tuple[Path, str], dict[str, Path]], src: str | None, tgt: str | None
) -> tuple[str, str]:
    (_, stem), files = max(prefixes.items(), key=lambda item: len(item[1]))
    others = [language for language in files if language not in (src, tgt)]
    if not src and not tgt:
        named = [(first, second) for first in files for second in files if f"{first}-{second}" in stem]
        if len(named) == 1:
            return named[0]
    elif len(others) == 1 or (src and tgt):
        return src or others[0], tgt or others[0]
    first, second = list(files)[:2]
    raise InputError(
        f"{source.name} comes in {listing(files)}. Say which way to translate, as in --src {first} --tgt {second}."
    )


def _read_sides(files: dict[str, Path], src: str, tgt: str, encoding: str | None, most: int | None) -> pd.DataFrame:
    for flag, language in (("--src", src), ("--tgt", tgt)):
        if language not in files:
            raise InputError(
                f"{flag} {language}: there is no such file beside {next(iter(files.values()))}. "
                f"The languages there: {listing(files)}."
            )
    if suffix_of(files[src]) == suffix_of(files[tgt]) == ".srt":
        return pd.DataFrame(subtitles.paired(files[src], files[tgt], encoding), columns=[src, tgt], dtype=object)
    first, second = (list(islice(_sentences(files[language], encoding), most)) for language in (src, tgt))
    shared = min(len(first), len(second))
    is_uneven = any(line.strip() for line in first[shared:] + second[shared:])
    if not is_uneven and shared != most and (at := _stray_blank(first, second)) is not None:
        raise InputError(
            f"{files[src]} and {files[tgt]} drift apart near line {at + 1:,}: they have equally many lines only "
            "because of a blank one further on. Mend the missing or extra line there."
        )
    if is_uneven:
        for language, side in ((src, first), (tgt, second)):
            if len(side) == 1 and "\r" in side[0]:
                raise InputError(f"{files[language]} ends its lines with CR alone. Save it with LF or CRLF.")
        at = _drift(first, second)
        here = " and ".join(repr(shortened("".join(side[at : at + 1]), 70)) for side in (first, second))
        raise InputError(
            f"{files[src]} has {counted(len(first), 'sentence')} and {files[tgt]} has {len(second):,}, so they cannot "
            f"be paired. They seem to drift apart near number {at + 1:,}, which reads {here}. "
            "Mend the missing or extra line there."
        )
    return pd.DataFrame({src: first[:shared], tgt: second[:shared]}, dtype=object)


def _stray_blank(first: list[str], second: list[str]) -> int | None:
    """Return where two files part, if they have equally many lines only thanks to blank ones."""
    pairs = {n: pair for n, pair in enumerate(zip(first, second, strict=False)) if any(map(str.strip, pair))}
    if not (lone := [number for number, pair in pairs.items() if not all(map(str.strip, pair))]):
        return None
    ours, theirs = ([line for line in side if line.strip()] for side in zip(*pairs.values(), strict=True))
    filled, ends_blank = [pair for number, pair in pairs.items() if number not in lone], lone[-1] == max(pairs)
    if len(filled) < _FEWEST_JUDGED or lone[-1] - lone[0] == len(lone) - 1 > 0:  # No pair lies between the blanks.
        return None
    if len(ours) == len(theirs):
        return lone[0] if ends_blank or _misfit(list(zip(ours, theirs, strict=True))) < _misfit(filled) else None
    # A blank last line may make up for one that is missing.
    return at if ends_blank and not lone[1:] and (at := _drift(ours, theirs)) < len(filled) - _FEWEST_JUDGED else None


def _misfit(pairs: list[tuple[str, str]]) -> float:
    """Return how much the ratio of the sides' lengths varies."""
    return float(np.std([np.log1p(len(one.strip())) - np.log1p(len(other.strip())) for one, other in pairs]))


def _drift(first: list[str], second: list[str]) -> int:
    """Translations have like lengths. Before the drift they pair up from the top, and after it from the bottom."""
    ours, theirs = (np.log1p([len(line.strip()) for line in side]) for side in (first, second))
    shared = min(len(ours), len(theirs))
    if not shared:
        return 0
    theirs = theirs + np.median(ours) - np.median(theirs)
    from_top, from_bottom = abs(ours[:shared] - theirs[:shared]), abs(ours[-shared:] - theirs[-shared:])
    return int(np.argmin(np.concatenate([[0], np.cumsum(from_top - from_bottom)])))


def _sentences(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding, newline="\n") as file:
        lines = (line.removesuffix("\n").removesuffix("\r") for line in file)
        if re.search(r"\.(xml|sgm)(\.gz)?$", path.name, re.IGNORECASE):
            # No XML parser: these files are often malformed, and a parser would expand entities that they declare.
            segments = _SEGMENT.findall("\n".join(lines))
            yield from (_ENTITY.sub(_character, segment).strip() for segment in segments)
        elif suffix_of(path) == ".srt":
            yield from (cue.text for cue in subtitles.cues(path, encoding))
        elif ".tags." in path.name:
            yield from (line for line in lines if not _TALK_METADATA.match(line))
        else:
            yield from lines


def _character(entity: re.Match[str]) -> str:
    if entity[1] in _ENTITIES:
        return _ENTITIES[entity[1]]
    number = int(entity[1][2:], 16) if entity[1][1] == "x" else int(entity[1][1:])
    return chr(number) if number < 0xD800 or 0xDFFF < number < 0x110000 else entity[0]


def _tatoeba(source: Source, hints: ReadHints, most_rows: int | None) -> Table | None:
    """Read lines of English, its translation and a credit, between tabs. Quotation marks are part of the text."""
    if source.map or not source.paths or not all(path.suffix.lower() in (".txt", ".tsv") for path in source.paths):
        return None
    lines = (line for path in source.paths for line in _sentences(path, hints.encoding) if line.strip())
    head = list(islice(lines, 20))
    if sum(bool(_CREDIT.search(line)) for line in head) <= len(head) / 2:
        return None
    rows = [_CREDIT.sub("", line).split("\t") for line in (*head, *islice(lines, most_rows))]
    unclear = [number for number, row in enumerate(rows) if len(row) != 2]
    notes = [f"{source.name}: skipped the rows that are not two texts and a credit (index {listing(unclear)})."]
    frame = pd.DataFrame([row[:2] for row in rows], columns=["0", "1"], dtype=object).drop(index=unclear)
    return Table(source.name, frame, declared=Declared(notes if unclear else []))


def _unnested(table: Table) -> Table:
    """Hub data sets keep both languages in one column of dictionaries."""
    frame, name = table.frame, match_column(table.frame, "translation")
    if name is None or not len(frame) or not isinstance(frame[name].iloc[0], Mapping):
        return table
    inner = pd.DataFrame([cell if isinstance(cell, Mapping) else {} for cell in frame[name]], dtype=object)
    return replace(table, frame=frame.drop(columns=name).assign(**{str(key): inner[key].to_numpy() for key in inner}))


def _language_column(frame: pd.DataFrame, name: str) -> str | None:
    """Return the column of that name or, as `de` is for `de-DE`, the only one of that language."""
    alike = [column for column in frame.columns if language_code(column) == name.strip().lower()]
    return match_column(frame, name) or (alike[0] if len(alike) == 1 else None)


def _columns(table: Table, src: str | None, tgt: str | None, source: Source) -> tuple[str, str]:
    frame, roles = table.frame, table.declared.roles
    texts = [name for name in frame.columns if not pd.api.types.is_numeric_dtype(frame[name])]
    texts = texts if len(texts) == 2 else table.texts(texts)
    found = [name and _language_column(frame, name) for name in (src, tgt)]
    if all(name.isdigit() for name in frame.columns) and len(texts) == 2 and not all(found):
        if any(found):
            is_reversed = found[0] == texts[1] or found[1] == texts[0]
        else:
            by_text = _is_reversed(frame[texts[0]], frame[texts[1]], src, tgt)
            by_name = by_text is None and _is_reversed_by_name(source, src, tgt)
            is_reversed = bool(by_text) or by_name
        first, second = (texts[1], texts[0]) if is_reversed else texts
        taken = [
            f"column {name} as {side} ({shortened(str(frame[name].iloc[0]), 50)!r})"
            for name, side in ((first, src or "the source"), (second, tgt or "the target"))
        ]
        table.declared.note(
            f"{table.name}: took {taken[0]} and {taken[1]}. --src {second} --tgt {first} turns them round."
        )
        return first, second
    if src and tgt and not any(found) and len(texts) == 2 and source.paths and not roles:
        raise InputError(
            f"{table.name} has no column {src!r} (for --src). Its columns: {listing(frame.columns, 20)}. "
            "If its first row is a pair and not a header, add --no-header."
        )
    src, tgt = (
        column
        or given
        or next((name for name in (match_column(frame, name) for name in usual) if name and name not in found), None)
        for column, given, usual in (
            (found[0], src, (roles.get("src", "source"), "src")),
            (found[1], tgt, (roles.get("tgt", "target"), "tgt")),
        )
    )
    named = [name and find_column(table, name, flag) for name, flag in ((src, "--src"), (tgt, "--tgt"))]
    free = by_role([name for name in texts if name not in named])
    if len(free) != named.count(None) and None in named and not (named[0] and len(frame.columns) == 1):
        example = [quoted(name) for name in (texts if len(texts) > 1 else frame.columns)][:2]
        hint = f", as in --src {example[0]} --tgt {example[1]}" if len(example) == 2 else ""
        raise UnknownLayout(
            f"{table.name} has the columns {listing(frame.columns)}. Name the sentences and their translations{hint}. "
            "For one file a language, give the prefix that they share."
        )
    if not any(named) and _is_reversed_by_name(source, free[0], free[-1]):
        return free[-1], free[0]
    return named[0] or free[0], named[1] or free[-1]


def _is_reversed(first: pd.Series, second: pd.Series, src: str | None, tgt: str | None) -> bool | None:
    """Say whether two unnamed columns have the named languages the other way round.

    Chinese shows in the text, and so does English. Else None.
    """
    codes = [language_code(name or "") for name in (src, tgt)]
    if "zh" in codes and is_chinese(first) != is_chinese(second):
        return is_chinese(second) == (codes[0] == "zh")
    if "en" in codes:
        english = [
            side.head(2000).astype(str).str.count(r"(?i)\b(the|is|you|of|and)\b").sum() for side in (first, second)
        ]
        return None if english[0] == english[1] else bool(english[1] > english[0]) == (codes[0] == "en")
    return None


def _is_reversed_by_name(source: Source, src: str | None, tgt: str | None) -> bool:
    """corpus.de-fr.tsv has German first."""
    wanted = [name and language_code(name) for name in (src, tgt)]
    name = Path(source.name).name.lower()
    for pair in re.findall(r"(?<![a-z])(?=([a-z]{2,3})(?:[-_2]|[-_]to[-_])([a-z]{2,3})(?![a-z]))", name):
        codes = [language_code(word) for word in pair]
        if any(wanted) and set(filter(None, wanted)) <= set(codes):
            return wanted[0] == codes[1] or wanted[1] == codes[0]
    return False
