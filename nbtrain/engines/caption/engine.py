import dataclasses
import glob
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.options import declared
from nbtrain.data.captions import Captions, image_column, read_captions
from nbtrain.data.columns import quoted
from nbtrain.data.images import as_picture, files_under, is_image_name, unreadable
from nbtrain.data.sources import DATA_SUFFIXES, ReadHints, Source, suffix_of, to_source
from nbtrain.data.tables import read_table
from nbtrain.engines.base import Engine, Predictor, Stage
from nbtrain.engines.caption.albums import locate, without_broken
from nbtrain.engines.caption.options import METRICS, CaptionOptions
from nbtrain.engines.caption.splits import album_of, choose_vocabulary, prepare
from nbtrain.engines.findings import Findings, warn_of_leak
from nbtrain.engines.progress import choose_metric

_TRAIN = Stage("train", "nbtrain.engines.caption.stages:train", ignores=frozenset({"test"}), variants=("model",))
_TEST = Stage("test", "nbtrain.engines.caption.stages:test", parallel=False)
_QUICK_CAPTIONS = 20_000


def _coco_results(
    call: Callable[..., Any], path: str | os.PathLike[str], data: Any = None, *, live: bool = False
) -> Path:
    """Write the captions of the evaluation images, or of `data`, as a results file that pycocotools loads."""
    results = call("coco_results", None if data is None else ENGINE.labelled(data), live=live)
    target = Path(path).expanduser().absolute()
    try:
        target.write_text(json.dumps(results))
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Give another path.") from None
    return target


class Caption(Engine):
    name = extra = "caption"
    summary = "Train an image captioner, and see where it looks for each word."
    options = CaptionOptions
    requires = ("torch", "torchvision", "timm", "transformers", "accelerate")
    members: ClassVar[Mapping[str, Callable[..., Any]]] = {"write_coco_results": _coco_results}

    def check(self, options: CaptionOptions, *, thorough: bool) -> tuple[CaptionOptions, Findings]:
        """Each source becomes a table of captions with its images' names and sizes, which identifies the run."""
        findings = Findings()
        changes: dict[str, Any] = {}
        sources = {"data": options.data, "eval": options.eval, "test": options.test}
        for name, role, folder in (
            ("data", "train", "images"),
            ("eval", "eval", "eval_images"),
            ("test", "test", "test_images"),
        ):
            if not isinstance(source := sources[name], Source):
                continue
            captions = read_captions(source, options.read_hints, role=role, image=options.image, text=options.text)
            if (
                name == "data"
                and captions.has_splits
                and options.eval is None
                and not (options.group or options.split_by)
            ):
                sources["eval"] = _own_evaluation(source, options.read_hints)
            near = [
                place for known in filter(None, [changes.get("images")]) for place in (known, str(Path(known).parent))
            ]
            frame, found = locate(captions, getattr(options, folder), f"--{folder.replace('_', '-')}", near)
            kept = ["image", "caption", "bytes", "image_id", options.group, options.split_by]
            wanted = {column.casefold() for column in filter(None, kept)}
            changes |= {
                name: Source(
                    source.name, frame=frame[[column for column in frame.columns if column.casefold() in wanted]]
                ),
                folder: found,
            }
            findings.notes += captions.notes
            if name == "data":
                findings.choices += _choices(captions, options, found)
        options = dataclasses.replace(options, **changes, best_by=choose_metric(options.best_by, METRICS))
        if thorough or len(changes["data"].frame) <= _QUICK_CAPTIONS:
            _look_closer(options, findings, thorough)
        return options, findings

    def stages(self, options: CaptionOptions) -> list[Stage]:
        return [_TRAIN, _TEST] if options.test else [_TRAIN]

    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        from nbtrain.engines.caption.predictor import CaptionPredictor

        # A run's own decoder class is the user's own code.
        trusted = bool(settings.get("trust_remote_code") or settings.get("decoder"))
        folders = [settings[name] for name in ("test_images", "eval_images", "images") if settings.get(name)]
        return CaptionPredictor(Path(model), device, trusted, folders)

    def inputs(self, value: Any) -> Source:
        """A table with the one column `image`, of whole paths or bytes."""
        is_path, start = isinstance(value, str | os.PathLike), Path.cwd()
        if is_path and not str(value).startswith(("sample:", "hf://")) and suffix_of(Path(value)) not in DATA_SUFFIXES:
            column = pd.Series(_image_files(str(value)), dtype=object)
        elif not is_path and not isinstance(value, Mapping) and as_picture(value) is not None:
            column = pd.Series([as_picture(value)], dtype=object)
        elif isinstance(value, list | tuple | np.ndarray) and not any(
            isinstance(item, Mapping | list | tuple) for item in value
        ):
            column = pd.Series([as_picture(item) for item in value], dtype=object)
        else:
            source = to_source(value)
            table, start = read_table(source, ReadHints()), source.paths[0].parent if source.paths else start
            column = table.frame.iloc[:, 0] if table.frame.shape[1] == 1 else table.frame[image_column(table, None)]
        pictures = [as_picture(cell) for cell in column]
        whole = [
            str(start / Path(name).expanduser())
            if isinstance(name, str) and (start / Path(name).expanduser()).exists()
            else name
            for name in pictures
        ]
        return Source(
            "the input", frame=pd.DataFrame({"image": pd.Series(whole, dtype=object).to_numpy()}, index=column.index)
        )

    def labelled(self, value: Any) -> Captions:
        return read_captions(declared(CaptionOptions)["test"].convert(value), ReadHints(), role="test")


def _image_files(text: str) -> list[str]:
    path = Path(text).expanduser()
    if path.is_file():
        return [str(path)]
    found = files_under(path) if path.is_dir() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if images := [str(name) for name in found if is_image_name(name)]:
        return images
    if path.is_dir() or glob.has_magic(text):
        raise InputError(f"There are no images in {path.absolute()}.")
    return [text]


def _own_evaluation(source: Source, hints: ReadHints) -> Source | None:
    try:
        read_captions(source, hints, role="eval")
    except InputError:
        return None
    return Source(f"{source.name} (val)", source.paths)


def _choices(captions: Captions, options: CaptionOptions, folder: str | None) -> list[str]:
    chosen = dict(zip(("image", "text"), captions.columns or (), strict=False))
    if folder and Path(folder) != Path.cwd():
        chosen["images"] = os.path.relpath(folder) if Path(folder).is_relative_to(Path.cwd()) else folder
    return [f"--{name} {quoted(value)}" for name, value in chosen.items() if not getattr(options, name)]


def _look_closer(options: CaptionOptions, findings: Findings, thorough: bool) -> None:
    split = prepare(options, findings)
    if options.test:
        test = album_of(options.test, options.test_images, findings)
        warn_of_leak(findings, test.index[test["image"].isin(split.train["image"]).to_numpy()], len(test), "test")
    for name, album in (("Training", split.train), ("Evaluation", split.eval)) if thorough else ():
        without_broken(album, unreadable(album["image"].tolist()), name, findings)
    if not options.model:
        choose_vocabulary(split.train, options, findings)


ENGINE = Caption()
