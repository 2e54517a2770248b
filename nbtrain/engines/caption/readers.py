"""Read captions from COCO, Flickr, Karpathy's files or any table, and find the folder that holds their images."""

import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, UnknownLayout, counted, listing
from nbtrain.data.columns import (
    VERDICT,
    Table,
    find_column,
    has_verdicts,
    holds_lists,
    match_column,
    quoted,
    rejected,
    unused_fields,
)
from nbtrain.data.encodings import encoding_notes, open_text
from nbtrain.data.formats.json_records import read_object
from nbtrain.data.image_files import find_images, image_column
from nbtrain.data.images import as_picture, files_under, is_image_name
from nbtrain.data.kinds import IMAGE, kind_of
from nbtrain.data.objects import from_rows
from nbtrain.data.reader import read_table
from nbtrain.data.sources import (
    Data,
    DataOrFraction,
    Named,
    ReadHints,
    Source,
    find_files,
    refuse_mixed_splits,
    suffix_of,
)
from nbtrain.data.values import is_several, leaves, parse_list

COCO_FIELDS = ("images.id", "images.file_name", "annotations.image_id", "annotations.caption")
KARPATHY_FIELDS = tuple(
    f"images.{name}"
    for name in ("filepath", "filename", "cocoid", "imgid", "split", "sentences.raw", "sentences.tokens")
)
_KARPATHY_SPLITS = {"train": ("train", "restval"), "eval": ("val",), "test": ("test",)}
_TOKEN_LINE = re.compile(r"(\S[^\t]*?)#\d+[\t ](.*)", re.DOTALL)
_TEXT_NAMES = ("caption", "captions", "text", "comment", "description", "sentences", "sentence", "alt_text")
_OBJECT_KEYS = ("raw", *_TEXT_NAMES, "tokens", "answer")
PROMPT_NAMES = ("prompt", "question", "instruction", "query")
_ANSWER_NAMES = ("answer", "answers", "response", "output")
FIRST_PROMPT = "first prompt"
"""The column for the questions, which a table of conversations gains."""
LATER_TURN = "later turn"
"""It also gains this, which is true for all but a conversation's first reply."""
_ASKING = ("human", "user")
_REPLYING = ("gpt", "assistant", "model")


def read_coco(document: dict[str, Any], path: Path) -> pd.DataFrame:
    try:
        from pycocotools.coco import COCO
    except ImportError:
        raise InputError(
            'Reading COCO files needs pycocotools. In nbtrain\'s source folder: pip install ".[caption]"'
        ) from None
    coco = COCO()
    coco.dataset = {"images": document["images"], "annotations": document["annotations"]}
    try:
        # Its index wants an id on each annotation, which files made by hand often lack.
        coco.dataset["annotations"] = [note | {"id": number} for number, note in enumerate(document["annotations"])]
        with redirect_stdout(io.StringIO()):
            coco.createIndex()
        by_text = {str(number): image for number, image in coco.imgs.items()}
        rows = [
            (
                image["file_name"] if (image := by_text.get(str(number))) else None,
                note["caption"],
                image["id"] if image else number,
            )
            for number, notes in coco.imgToAnns.items()
            for note in notes
        ]
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a COCO captions file ({error} is missing or malformed). "
            "Its images need id and file_name, and its annotations image_id and caption."
        ) from None
    return pd.DataFrame(rows, columns=["image", "caption", "image_id"], dtype=object)


def read_karpathy(document: dict[str, Any], path: Path, role: str) -> pd.DataFrame:
    try:
        rows = [
            (
                str(Path(image.get("filepath", ""), image["filename"])),
                sentence.get("raw") or " ".join(sentence["tokens"]),
                image.get("cocoid", image.get("imgid")),
            )
            for image in document["images"]
            if image.get("split", "train") in _KARPATHY_SPLITS[role]
            for sentence in image["sentences"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a Karpathy file ({error}). Each image needs filename and sentences.") from None
    return pd.DataFrame(rows, columns=["image", "caption", "image_id"], dtype=object)


class CaptionData(Data):
    """A folder stays a folder, since its images matter as much as its text files."""

    def convert(self, value: Any) -> Any:
        given = value.value if isinstance(value, Named) else value
        if isinstance(given, str | os.PathLike) and str(given) and os.path.isdir(os.path.expanduser(given)):  # noqa: PTH111, PTH112
            return Source(str(given), paths=(Path(given).expanduser().absolute(),))
        return super().convert(value)


class CaptionDataOrFraction(CaptionData, DataOrFraction):
    pass


@dataclass
class Captions:
    name: str
    frame: pd.DataFrame
    """A row for each caption: `image` (a name, a path or bytes), `caption`, and perhaps `image_id` and others."""
    near: list[Path]
    """Where to look for the images."""
    notes: list[str] = field(default_factory=list)
    columns: tuple[str, str] | None = None
    """Of a table: those of the images and the captions."""
    has_splits: bool = False
    unused: list[str] = field(default_factory=list)
    table: Table | None = None


def read_captions(
    source: Source, hints: ReadHints, *, role: str = "train", image: str | None = None, text: str | None = None
) -> Captions:
    """`role` picks the split of a Karpathy file: train, eval or test."""
    if source.frame is not None:
        table = read_table(source, hints, known_columns=filter(None, (image, text)))
        return _from_table(table, [Path.cwd()], image, text)
    if source.map:
        files = replace(source, paths=tuple(file for path in source.paths for file in find_files(str(path))))
        folder = files.paths[0].parent
        return _from_table(read_table(files, hints), [folder, Path.cwd(), folder.parent], image, text)
    parts = [_from_path(path, hints, role, image, text) for path in source.paths]
    whole = parts[0]
    whole.name = source.name
    whole.unused = list(dict.fromkeys(name for part in parts for name in part.unused))
    texts = [path for path in source.paths if suffix_of(path) in (".txt", ".token", ".json") and path.is_file()]
    whole.notes = list(dict.fromkeys([*whole.notes, *encoding_notes(texts, hints.encoding)]))
    if len(parts) > 1:
        whole.frame = pd.concat([part.frame for part in parts], ignore_index=True)
    if whole.frame.empty:
        raise InputError(f"{source.name} has no captions" + (f" in its {role} split." if whole.has_splits else "."))
    return whole


def _from_path(path: Path, hints: ReadHints, role: str, image: str | None, text: str | None) -> Captions:
    if path.is_dir():
        return _from_folder(path, hints, image, text)
    near = [path.parent, Path.cwd(), path.parent.parent]
    if suffix_of(path) == ".json" and (document := read_object(path, hints.encoding)):
        if isinstance(document.get("images"), list) and all(isinstance(item, dict) for item in document["images"]):
            if "annotations" in document:
                return Captions(path.name, read_coco(document, path), near, unused=_others(document, COCO_FIELDS))
            if (
                document["images"] and {"id", "file_name"} <= document["images"][0].keys()
            ):  # A test set, with no captions.
                rows = [(item.get("file_name"), None, item.get("id")) for item in document["images"]]
                return Captions(
                    path.name, pd.DataFrame(rows, columns=["image", "caption", "image_id"], dtype=object), near
                )
            if document["images"] and "sentences" in document["images"][0]:
                frame, unused = read_karpathy(document, path, role), _others(document, KARPATHY_FIELDS)
                return Captions(path.name, frame, near, has_splits=True, unused=unused)
        if document and all(map(is_image_name, islice(document, 20))):
            if all(isinstance(value, Mapping) for value in document.values()):
                table = Table(path.name, from_rows([{**value, "image": name} for name, value in document.items()]))
                return _from_table(table, near, "image", text)
            fields: dict[str, None] = {}
            frame = _rows((name, _texts(cell, "caption", fields) or [None]) for name, cell in document.items())
            return Captions(path.name, frame, near, unused=list(fields))
    if suffix_of(path) in (".txt", ".token", ".lst", ""):
        head = list(islice(_lines(path, hints), 20))
        if head and sum(bool(_TOKEN_LINE.fullmatch(line)) for line in head) > len(head) / 2:
            return _flickr_tokens(path, hints, near)
        if head and all(map(is_image_name, head)):
            return _split_list(path, hints, near)
    table = read_table(
        Source(path.name, paths=(path,)),
        replace(hints, tabular=True),
        known_columns=filter(None, (image, text, "caption")),
    )
    return _from_table(table, near, image, text)


def _others(document: dict[str, Any], read: tuple[str, ...]) -> list[str]:
    """Judge by the first items of each list, since such files are large and regular."""
    head = {key: value[:100] if isinstance(value, list) else value for key, value in document.items()}
    return [name for name in leaves(head, "") if name not in read]


def _lines(path: Path, hints: ReadHints) -> Iterable[str]:
    with open_text(path, hints.encoding, newline=None) as file:
        yield from filter(None, (line.strip() for line in file))


def _rows(pairs: Iterable[tuple[Any, Any]]) -> pd.DataFrame:
    """An image may come with one caption or with a list of them."""
    return pd.DataFrame(list(pairs), columns=["image", "caption"], dtype=object).explode("caption", ignore_index=True)


def _flickr_tokens(path: Path, hints: ReadHints, near: list[Path]) -> Captions:
    matches = [(_TOKEN_LINE.fullmatch(line), line) for line in _lines(path, hints)]
    odd = [repr(line[:40]) for match, line in matches if not match]
    notes = [f"{path.name}: skipped the lines that are not name#number and a caption: {listing(odd, 3)}."]
    return Captions(path.name, _rows((match[1], match[2]) for match, _ in matches if match), near, notes if odd else [])


def _split_list(path: Path, hints: ReadHints, near: list[Path]) -> Captions:
    names = list(dict.fromkeys(_lines(path, hints)))
    beside = [
        other for other in sorted(path.parent.iterdir()) if re.search("token|caption|results", other.name.lower())
    ]
    # The original captions, not Flickr8k's lemmatised copy of them.
    for other in sorted(filter(Path.is_file, beside), key=lambda other: "lemma" in other.name):
        try:
            found = _from_path(other, hints, "train", None, None) if other != path else None
        except InputError:
            continue
        if found and found.frame["image"].isin(names).any():
            frame = pd.DataFrame({"image": names}, dtype=object).merge(found.frame, how="left")
            return Captions(path.name, frame, near, [f"{path.name}: took the captions from {other.name}."])
    raise InputError(
        f"{path} lists images, and no file beside it has their captions. Put Flickr8k.token.txt or captions.txt there."
    )


def _from_folder(folder: Path, hints: ReadHints, image: str | None, text: str | None) -> Captions:
    files = files_under(folder)
    known, images = set(files), [path for path in files if is_image_name(path)]
    if lists := [path for path in files if path.name.lower() in ("metadata.jsonl", "metadata.csv", "metadata.parquet")]:
        refuse_mixed_splits(folder, lists)
        parts = [_from_path(path, hints, "train", image, text) for path in lists]
        for path, part in zip(lists, parts, strict=True):
            inside = path.parent.relative_to(folder)
            part.frame["image"] = [
                str(inside / name) if isinstance(name, str) else name for name in part.frame["image"]
            ]
        frame = pd.concat([part.frame for part in parts], ignore_index=True)
        return Captions(folder.name, frame, [folder], parts[0].notes, unused=parts[0].unused)

    def sidecar(path: Path) -> Path | None:
        options = (path.with_suffix(".txt"), path.with_suffix(".caption"), path.with_name(f"{path.name}.txt"))
        return next((option for option in options if option in known), None)

    if any(map(sidecar, images)):
        refuse_mixed_splits(folder, {path.parent for path in images})
        pairs = (
            (str(path.relative_to(folder)), list(_lines(own, hints)) if (own := sidecar(path)) else None)
            for path in images
        )
        return Captions(folder.name, _rows(pairs), [folder])
    others = [path for path in files if suffix_of(path) in (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xlsx")]
    others = [path for path in others if not path.name.upper().startswith(("README", "LICENSE"))]
    if len(others) == 1:
        return _from_path(others[0], hints, "train", image, text)
    advice = f"Name one of its files: {listing(path.relative_to(folder) for path in others)}."
    raise InputError(
        f"The folder {folder} has no metadata.jsonl, and no .txt file beside each image. "
        + (advice if others else "Add those, or give a table of image paths and captions.")
        + " To learn each image's folder as its class, use %finetune." * (len({path.parent for path in images}) > 1)
    )


def _with_lone_images(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """Take each image out of a list that holds it alone, as LLaMA-Factory's `images` does."""
    for name in frame.columns:
        if holds_lists(frame[name]) and kind_of(frame[name]).name != IMAGE == kind_of(frame[name].explode()).name:
            cells = [list(cell) if is_several(cell) else [] for cell in frame[name]]
            if several := [index for index, cell in zip(frame.index, cells, strict=True) if cell[1:]]:
                raise UnknownLayout(f"{source} has several images in the rows {listing(several)}, and a row takes one.")
            frame = frame.assign(**{name: pd.Series([next(iter(cell), None) for cell in cells], dtype=object).array})
    return frame


def _texts(cell: Any, path: str, unused: dict[str, None]) -> list[Any]:
    """Return a cell's captions. Of an object that is one field."""
    if isinstance(cell, str) and cell[:2] in ("['", '["', "[{"):
        cell = parse_list(cell) or cell
    if is_several(cell):
        items = [reply for _, reply in _exchanges(cell)][:1] if any(map(_speaker, cell)) else cell
        return [text for item in items for text in _texts(item, path, unused)]
    if not isinstance(cell, Mapping):
        return [cell]
    if (key := next((key for key in _OBJECT_KEYS if cell.get(key) is not None), None)) is None:
        raise InputError(
            f"The captions in {path} are objects with the fields {listing(cell)}, and none is named as a caption. "
            f"Name the field, as in --text {quoted(next(iter(leaves(cell, path))))}."
        )
    others = {name: item for name, item in cell.items() if name not in (key, "type")}
    unused |= leaves(others, path) if others else {}
    return [" ".join(cell[key])] if key == "tokens" else _texts(cell[key], f"{path}.{key}", unused)


def _speaker(item: Any) -> Any:
    return item.get("from", item.get("role")) if isinstance(item, Mapping) else None


def _exchanges(cell: Any) -> list[tuple[str | None, Any]]:
    """Return each reply of a conversation after what the user said last, without LLaVA's mark for the image."""
    if isinstance(cell, str) and cell.startswith("[{"):
        cell = parse_list(cell)
    exchanges, prompt = [], None
    for turn in filter(_speaker, cell) if is_several(cell) else ():
        content = turn.get("value", turn.get("content"))
        if _speaker(turn) in _ASKING:
            parts = content if is_several(content) else [content]
            texts = (part.get("text") if isinstance(part, Mapping) else part for part in parts)
            prompt = " ".join(map(str, filter(None, texts))).replace("<image>", "").strip()
        elif _speaker(turn) in _REPLYING and turn.get("weight") != 0:
            exchanges.append((prompt, content))
    return exchanges


def is_later_turn(frame: pd.DataFrame) -> np.ndarray:
    return frame[LATER_TURN].eq(True).to_numpy() if LATER_TURN in frame else np.zeros(len(frame), bool)


def _from_table(table: Table, near: list[Path], image: str | None, text: str | None) -> Captions:
    # Flickr's name.jpg#0, once a spreadsheet has saved the token file.
    frame = table.frame = table.frame.replace(r"(?i)^(\S+\.(?:jpe?g|png))#\d+$", r"\1", regex=True)
    if frame.empty:
        raise InputError(f"{table.name} has no rows.")
    frame = table.frame = _with_lone_images(frame, table.name)
    image = image_column(table, image)
    marks = [VERDICT] if has_verdicts(frame, [text]) else []
    others = [name for name in frame.columns if name not in (image, *marks)]
    named = [name for wanted in _TEXT_NAMES if (name := match_column(frame[others], wanted))]
    if any(match_column(frame[others], name) for name in PROMPT_NAMES):
        named += [name for wanted in _ANSWER_NAMES if (name := match_column(frame[others], wanted))]
    wordy = [name for name in others if table.texts([name]) or holds_lists(frame[name])]
    is_series = len({re.sub(r"\d+$", "", name) for name in wordy}) == 1
    found = [find_column(table, text, "--text")] if text else named[:1] or wordy[: 1 if is_series else None] or others
    if len(found) != 1:
        raise UnknownLayout(
            f"{table.name} has the columns {listing(frame.columns)}. Say which holds the captions"
            + (f", as in --text {quoted(found[0])}." if found else " with --text.")
        )
    rest = frame.drop(columns=[image, found[0], "image", "caption"], errors="ignore")
    # caption_1, caption_2 and so on are all captions, unless one is asked for.
    stem = re.sub(r"[\W_]*\d+$", "", found[0])
    numbered = [name for name in others if not text and re.fullmatch(rf"{re.escape(stem)}([\W_]*\d+)?", name)]
    texts, fields = numbered or found, dict[str, None]()
    written = table.as_written(texts)
    captions = [
        [caption for name, cell in zip(texts, cells, strict=True) for caption in _texts(cell, name, fields)]
        for cells in zip(*(written[name] for name in texts), strict=True)
    ]
    columns: dict[str, list[Any]] = {"image": [as_picture(cell) for cell in frame[image]], "caption": captions}
    dialogues = [_exchanges(cell) for cell in written[texts[0]]]
    if any(prompt for exchanges in dialogues for prompt, _ in exchanges):
        rows = [
            [(prompt, text) for prompt, reply in one for text in _texts(reply, texts[0], fields)] for one in dialogues
        ]
        rows = [own or [(None, caption) for caption in others] for own, others in zip(rows, captions, strict=True)]
        columns["caption"], columns[FIRST_PROMPT] = ([[pair[side] for pair in own] for own in rows] for side in (1, 0))
        columns[LATER_TURN] = [[pair[0] is not None and number > 0 for number, pair in enumerate(own)] for own in rows]
    tidy = rest.assign(**{name: pd.Series(values, dtype=object).to_numpy() for name, values in columns.items()})
    if (refused := rejected(frame, texts)).any():
        table.declared.note(
            f"{table.name}: dropped {counted(int(refused.sum()), 'row')} whose {VERDICT} is reject or ignore "
            f"(index {listing(frame.index[refused])})."
        )
    return Captions(
        table.name,
        tidy[~refused].explode([name for name in columns if name != "image"]),
        near,
        table.notes,
        (image, found[0] if len(numbered) < 2 else ""),
        unused=[*unused_fields(table, [image, *texts, *marks, "image_id"]), *fields],
        table=table,
    )


def locate(
    captions: Captions, given: str | None, flag: str, role: str, also_near: Sequence[str] = ()
) -> tuple[pd.DataFrame, str | None]:
    """Return the captions with each image's `bytes` (-1 if it is missing), and the folder that names start from."""
    frame = captions.frame.copy()
    places = [Path(given)] if given else [*captions.near[:1], *map(Path, also_near), *captions.near[1:]]
    described, folder = find_images(captions.name, frame["image"].tolist(), places, flag, role)
    frame["image"] = pd.Series([name for name, _ in described], dtype=object).to_numpy()
    return frame.assign(bytes=[size for _, size in described]), str(folder) if folder else None
