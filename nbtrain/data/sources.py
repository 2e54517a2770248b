"""What DATA may be: files, an object in memory, a hub data set or a built-in sample."""

import glob
import importlib.util
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core import helper_process
from nbtrain.core.errors import InputError, RunFailed, counted, did_you_mean, listing
from nbtrain.core.files import digest, new_folder
from nbtrain.core.options import Number, OptionType
from nbtrain.core.text import say
from nbtrain.data import samples, snapshots
from nbtrain.data.image_folders import image_rows, images_among
from nbtrain.data.images import is_image_name
from nbtrain.data.limits import unpacked_size
from nbtrain.data.objects import choose_split, to_frame

_FILE_NAME = re.compile(r"\.(parquet|jsonl?|[ct]sv|txt|xlsx|conllu?|tmx|gz)$", re.IGNORECASE)
_BATCH_ROWS = 10_000
DATA_SUFFIXES = {
    *(".csv", ".tsv", ".tab", ".psv", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx"),
    *(".txt", ".md", ".raw", ".conll", ".conllu", ".iob", ".iob2", ".bio"),
    *(".tfrecord", ".tfrecords", ".libfm", ".libsvm", ".ffm", ".tmx", ".xlf", ".xliff", ".po"),
}


# The download runs in a helper process, because `datasets` may import torch.
def download(address: str, splits: tuple[str, ...]) -> tuple[Path, ...]:
    """Fetch data from hf://owner/dataset[/config][:split] or hf://datasets/owner/dataset/path."""
    location, _, split = address.removeprefix("hf://").removeprefix("datasets/").partition(":")
    parts = location.strip("/").split("/")
    names_files = len(parts) > 3 or (len(parts) == 3 and bool(_FILE_NAME.search(location) or glob.has_magic(location)))
    if len(parts) < 2 or (names_files and split):
        raise InputError(
            f"{address} is neither hf://owner/dataset[/config][:split] nor hf://datasets/owner/dataset/FILE."
        )
    wanted = (split,) if split else splits
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "nbtrain" / "hub" / digest([parts, () if names_files else wanted])
    if not folder.exists():
        if importlib.util.find_spec("datasets") is None:
            raise InputError(f"Reading {address} needs the datasets package: pip install datasets")
        say(f"Downloading {address} ...")
        with new_folder(folder) as scratch:
            try:
                if names_files:
                    helper_process.call(f"{__name__}:fetch_files", scratch, "/".join(["datasets", *parts]))
                else:
                    repository, config = "/".join(parts[:2]), "".join(parts[2:]) or None
                    helper_process.call(f"{__name__}:fetch_split", scratch, repository, config, wanted)
            except RunFailed as error:
                raise InputError(
                    f"{address} could not be downloaded. Check the name and the network.\n{error}"
                ) from None
    return tuple(sorted(path for path in folder.rglob("*") if path.is_file()))


def fetch_files(folder: Path, pattern: str) -> None:
    from huggingface_hub import HfFileSystem

    hub = HfFileSystem()
    names = [name for match in hub.glob(pattern) for name in hub.find(match)]
    if not names:
        raise InputError(f"The hub has no file hf://{pattern}. Check the path under the data set's Files tab.")
    shared = os.path.commonpath([Path(name).parent for name in names])
    for name in names:
        target = folder / Path(name).relative_to(shared)
        target.parent.mkdir(parents=True, exist_ok=True)
        hub.get_file(name, str(target))


def fetch_split(folder: Path, repository: str, config: str | None, wanted: tuple[str, ...]) -> None:
    """A split may be sliced or joined as `datasets` allows, as in train[:10%]+test."""
    import datasets
    import pyarrow.parquet as pq

    repository, _, revision = repository.partition("@")
    settings: dict[str, Any] = {"path": repository, "name": config, "revision": revision or None}
    files = datasets.load_dataset_builder(**settings).config.data_files
    files = {str(name): list(paths) for name, paths in files.items()}
    split = wanted[0] if len(wanted) == 1 else choose_split(list(files), wanted, repository)
    names = list(files) if split == "all" else [part.partition("[")[0].strip() for part in split.split("+")]
    # Given only `split`, datasets would download and build all the others too.
    own = {name: files[choose_split(list(files), (name,), repository)] for name in names}
    rows = datasets.load_dataset(**settings, data_files=own, split=split, verification_mode="no_checks")
    described = {"huggingface": json.dumps({"info": {"features": rows.features.to_dict()}, "label_names": True})}
    with pq.ParquetWriter(folder / "data.parquet", rows.features.arrow_schema.with_metadata(described)) as writer:
        for batch in rows.with_format("arrow").iter(_BATCH_ROWS):
            writer.write_table(batch)


@dataclass(frozen=True)
class ReadHints:
    """What the user has said about a file. None means that it is detected."""

    encoding: str | None = None
    sep: str | None = None
    header: bool | None = None
    prose: bool = False
    """A file whose suffix names no table format is running text, whatever it looks like."""
    tabular: bool = False
    """The opposite: such a file is a table, even if its rows read like prose."""
    by_folder: bool = False
    """Text files in a folder for each class are a row each, labelled by their folder."""
    types: Mapping[str, str] = field(default_factory=dict)
    """The kinds that --types gives to columns."""
    described: tuple[str, ...] = ()
    """The columns that flags name. Of files that differ in their columns, those that have these are read."""
    images: str | None = None
    """The folder that the names of images start from."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "ReadHints":
        encoding, sep, header, images = map(options.get, ("encoding", "sep", "header", "images"))
        return cls(encoding, sep, header, types=options.get("types") or {}, images=images)


@dataclass(frozen=True)
class Source:
    name: str
    """What the user called it, for messages."""
    paths: tuple[Path, ...] = ()
    frame: pd.DataFrame | None = field(default=None, compare=False, repr=False)
    part: "Part | None" = None
    essence: pd.DataFrame | None = field(default=None, compare=False, repr=False)
    """The part of the frame by which a line finds its stored runs, some of which hold no more than this."""
    map: Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    """What turns each record of its files into rows."""
    passed_over: tuple[str, ...] = field(default=(), compare=False)
    """The files in its folder whose names are of no known format."""
    corpus: "Source | None" = field(default=None, compare=False)
    """What its queries are to search."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A frame may hold objects of the notebook's own classes, which a model server could not unpickle."""
        frame = None if self.frame is None else snapshots.to_bytes(self.frame)
        return _unpickled, (self.name, self.paths, frame, self.part, self.map, self.corpus)

    @property
    def size(self) -> int:
        """Return the bytes in its files, once they are unpacked."""
        return sum(map(unpacked_size, self.paths))


@dataclass(frozen=True)
class Part:
    """The rows of a source that have one of these values in a column."""

    whole: Source
    column: str
    values: frozenset[str]


def _unpickled(
    name: str, paths: tuple[Path, ...], frame: bytes | None, part: Any = None, map: Any = None, corpus: Any = None
) -> Source:
    loaded = None if frame is None else snapshots.load(io.BytesIO(frame))
    return Source(name, paths, loaded, part, map=map, corpus=corpus)


def suffix_of(path: Path) -> str:
    """Return the suffix that tells the format, looking past .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def to_source(value: Any, *, name: str | None = None, splits: tuple[str, ...] = ("train",)) -> Source:
    """`splits` are the parts to look for, in order, where the data set comes in parts."""
    if isinstance(value, Source):
        return value
    if isinstance(value, Named):
        return to_source(value.value, name=value.name, splits=splits)
    if isinstance(value, str) and value.startswith("sample:"):
        return Source(value, frame=samples.make(value.removeprefix("sample:")))
    if isinstance(value, str) and value.startswith("hf://"):
        return Source(value, paths=download(value, splits))
    if isinstance(value, str | os.PathLike) and str(value) and os.path.isdir(os.path.expanduser(value)):  # noqa: PTH111, PTH112
        return _of_folder(str(value), splits)
    if isinstance(value, str | os.PathLike):
        return Source(str(value), paths=find_files(str(value)))
    if isinstance(value, list | tuple) and value and all(isinstance(item, os.PathLike) for item in value):
        files = tuple(path for item in value for path in find_files(str(item)))
        return Source(name or counted(len(files), "file"), paths=files)
    name = name or f"the {type(value).__name__}"
    return Source(name, frame=to_frame(value, name, splits))


def find_files(pattern: str) -> tuple[Path, ...]:
    path = Path(pattern).expanduser()
    if pattern and os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        return (path.absolute(),)
    if pattern and os.path.isdir(path):  # noqa: PTH112
        return _of_folder(pattern, ("train",)).paths
    matches = [Path(match).absolute() for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if files := tuple(match for match in matches if match.is_file()):
        return files
    if not os.path.isdir(path.parent):  # noqa: PTH112
        raise InputError(f"There is no file {pattern}: the folder {path.parent.absolute()} does not exist.")
    names = sorted(entry.name for entry in path.parent.iterdir())
    if longer := [name for name in names if path.name and name.startswith(f"{path.name}.")]:
        raise InputError(f"{pattern} is only the start of a name. Give one of these in full: {listing(longer)}.")
    hint = did_you_mean(path.name, names)
    raise InputError(f"There is no file {pattern} (looked in {path.parent.absolute()}).{hint}")


def _of_folder(name: str, splits: tuple[str, ...]) -> Source:
    folder = Path(name).expanduser().absolute()
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(
            part.startswith((".", "_", "~$")) or part == "nbtrain_runs" for part in path.relative_to(folder).parts
        )
        and not path.name.upper().startswith(("README", "LICENSE"))
    ]
    files = [path for path in visible if suffix_of(path) in DATA_SUFFIXES or path.name.startswith("part-")]
    if images := images_among(visible, files):
        return _of_images(name, image_rows(folder, images), splits, sorted(set(visible) - set(images)))
    others = tuple(str(path.relative_to(folder)) for path in sorted(set(visible) - set(files)))
    if not files:
        advice = f"Name the files to read, among {listing(others)}." if others else "It is empty."
        raise InputError(f"The folder {folder} has no file whose suffix names a format of data. {advice}")
    judgements = {path.name.partition(".")[0]: path for path in files if path.parent == folder / "qrels"}
    texts = [path for path in files if path.parent == folder and path.name.partition(".")[0] in ("corpus", "queries")]
    if judgements and len(texts) == 2:
        part = choose_split(
            list(judgements), (*splits, *judgements) if len(judgements) == 1 else splits, f"{name}/qrels"
        )
        return Source(name, paths=(texts[0], judgements[part], texts[1]))
    refuse_mixed_splits(folder, files)
    return Source(name, paths=tuple(files), passed_over=tuple(one for one in others if not is_image_name(one)))


def _of_images(name: str, rows: pd.DataFrame, splits: tuple[str, ...], others: list[Path]) -> Source:
    """Training data keeps its marks, by which it is parted later."""
    if "split" in rows and splits[0] != "train":
        rows = rows[rows["split"] == choose_split(rows["split"].dropna().unique().tolist(), splits, name)]
        rows = rows.drop(columns="split")
    return Source(name, frame=rows, passed_over=tuple(path.name for path in others))


def is_beir(paths: tuple[Path, ...]) -> bool:
    """Say whether these are a corpus, its judgements and its queries."""
    names = [path.parent.name if number == 1 else path.name.partition(".")[0] for number, path in enumerate(paths[:4])]
    return names == ["corpus", "qrels", "queries"]


def refuse_mixed_splits(folder: Path, files: Iterable[Path]) -> None:
    """Reading a benchmark's whole folder would train on its test set without a word."""
    parts = {
        word: path for path in sorted(files) for word in re.findall("[a-z]+", str(path.relative_to(folder)).lower())
    }
    held_out = parts.keys() & {"dev", "val", "valid", "validation", "eval", "test", "tst"}
    if (
        "train" in parts
        and held_out
        and parts[(held := min(held_out, key=lambda word: (word[0] == "t", word)))] != parts["train"]
    ):
        raise InputError(
            f"The folder {folder} holds both training and held-out files. "
            f"Name them apart: {parts['train']} --eval {parts[held]}"
        )


@dataclass(frozen=True)
class Named:
    """A notebook variable with its name, which messages then use."""

    name: str
    value: Any


@dataclass
class Data(OptionType):
    metavar: str = "DATA"
    splits: tuple[str, ...] = ("train",)

    def convert(self, value: Any) -> Any:
        return to_source(value, splits=self.splits)

    def takes_variable(self, value: object) -> bool:
        if isinstance(value, type) or callable(value):
            return False
        plain = isinstance(value, str | os.PathLike | list | tuple | Mapping | pd.DataFrame | pd.Series | np.ndarray)
        return plain or hasattr(value, "to_pandas") or hasattr(value, "collect")

    def names_files(self, word: str) -> bool:
        return os.path.exists(word)  # noqa: PTH110 - Path.exists raises on a very long word

    def suggestions(self) -> tuple[str, ...]:
        return tuple(f"sample:{name}" for name in samples.SAMPLES)


class File(OptionType):
    """One file, which identifies a run by its content as data does."""

    metavar = "FILE"

    def convert(self, value: Any) -> Source:
        if isinstance(value, Source):
            return value
        if not isinstance(value, str | os.PathLike) or os.path.isdir(value):  # noqa: PTH112
            raise ValueError(f"takes the path of a file, not {value!r}.")
        if len(paths := find_files(str(value))) > 1:
            raise ValueError(f"takes one file, and {value} matches {len(paths)}.")
        return Source(str(value), paths=paths)

    def takes_variable(self, value: object) -> bool:
        return isinstance(value, str | os.PathLike)


class Folder(OptionType):
    metavar = "FOLDER"

    def convert(self, value: Any) -> str:
        if not isinstance(value, str | os.PathLike) or not Path(value).expanduser().is_dir():
            raise ValueError(f"takes a folder, and there is no folder {value} (looked from {Path.cwd()}).")
        return str(Path(value).expanduser().absolute())

    def takes_variable(self, value: object) -> bool:
        return isinstance(value, str | os.PathLike)


@dataclass
class DataOrFraction(Data):
    metavar: str = "DATA|FRACTION"
    splits: tuple[str, ...] = ("validation", "valid", "dev", "test")
    may_be_zero: bool = False

    def convert(self, value: Any) -> Any:
        given = value.value if isinstance(value, Named) else value
        try:
            number = Number().convert(given) if isinstance(given, str | float | int) else None
        except ValueError:
            number = None
        if number is None:
            return super().convert(value)
        if not 0 < number < 1 and not (number == 0 and self.may_be_zero):
            raise ValueError(f"takes data or a fraction between 0 and 1, such as 0.1, not {given}.")
        return number

    def takes_variable(self, value: object) -> bool:
        return isinstance(value, float) or super().takes_variable(value)
