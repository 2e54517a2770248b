"""Use a captioner."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.data.columns import Table, match_column
from nbtrain.data.findings import Findings
from nbtrain.data.image_files import image_column, refuse_namesakes, relocated
from nbtrain.data.images import BadImage, Picture, data_uri, load_ahead, played_picture
from nbtrain.data.sources import Source
from nbtrain.data.split import sample_positions
from nbtrain.engines.caption.data import gather, image_units, label_of, prompts_of, read_prompts, without_broken
from nbtrain.engines.caption.describer import Describer, OwnDescriber
from nbtrain.engines.caption.lstm.captioner import Captioner
from nbtrain.engines.caption.metrics import caption_measures, evaluate_outputs, scorer_of
from nbtrain.engines.caption.options import PretrainedSpec
from nbtrain.engines.caption.readers import is_later_turn, locate, read_captions
from nbtrain.engines.caption.vlm.captioner import PretrainedCaptioner
from nbtrain.engines.predictor import Predictor
from nbtrain.export.formats.pretrained import FORMATS, Loaded
from nbtrain.models.folders import copy_model
from nbtrain.models.generation import seeded
from nbtrain.models.image_features import FeatureCache
from nbtrain.training.evaluation import Evaluation, Measures
from nbtrain.training.options import RUN_PREFIX
from nbtrain.training.ranks import torch_device
from nbtrain.training.reporter import plain
from nbtrain.training.results import held_rows

_EXAMPLES = 8


class CaptionPredictor(Predictor):
    def __init__(self, model: str, device: str, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._folder, self._device = Path(settings.get("prompted_as", model)), torch_device(device)
        self._batch_size = 8 if self._device.type == "cpu" else 64
        self._image_folders = [
            settings[name] for name in ("test_images", "eval_images", "images") if settings.get(name)
        ]
        self._played: tuple[Picture, Any] = b"", None
        self._model: Describer
        if PretrainedSpec.load(self._folder):
            trusted = bool(settings.get("trust_remote_code"))
            trained = settings.get("prompted_as")
            quantize = settings.get("quantize") if trained else None  # The base is what the run started from.
            self._model = PretrainedCaptioner.load(model, self._device, trusted, trained, quantize)
            self._batch_size = 16
            return
        # A decoder class of this run or of the one that it went on from is the user's own code.
        trusted = any(map(settings.get, ("trust_remote_code", "decoder"))) or str(settings.get("model")).startswith(
            RUN_PREFIX
        )
        self._model = OwnDescriber(Captioner.load(self._folder, trusted).to(self._device))

    def answers(self, source: Source, prompt: Any = None, **decoding: Any) -> pd.DataFrame:
        """An image that cannot be read keeps its place, with no prediction and the reason under `error`."""
        pictures, index = self._pictures(source)
        assert source.frame is not None
        prompts = self._prompts(Table(source.name, source.frame.rename(columns=str)), prompt)
        results = self._write(pictures, prompts, decoding, scored=True)
        problems = [str(result) if isinstance(result, BadImage) else None for result in results]
        if results and all(problems):
            raise InputError(f"The image {label_of(pictures[0], index[0])} {problems[0]}.")
        table = {
            "image": [picture if isinstance(picture, str) else None for picture in pictures],
            **({"prompt": prompts} if prompt is not None or self._model.prompt is None else {}),
            "prediction": [None if isinstance(result, BadImage) else result[0] for result in results],
            "score": [math.nan if isinstance(result, BadImage) else math.exp(result[1]) for result in results],
        }
        errors = {"error": [problem and f"The image {problem}." for problem in problems]} if any(problems) else {}
        return pd.DataFrame(table | errors, index=index)

    def embed(self, source: Source) -> np.ndarray:
        """Return the mean of the encoder's features. NaN for an image that cannot be read."""
        batches = map(self._unless_cancelled, self._model.encoded(self._pictures(source)[0]))
        means = [
            None if isinstance(one, BadImage) else one.float().mean(0).numpy() for batch in batches for one in batch
        ]
        width = next((len(mean) for mean in means if mean is not None), 0) or self._model.width
        return np.array([np.full(width, np.nan) if mean is None else mean for mean in means], np.float32).reshape(
            -1, width
        )

    def rows(self, source: Source) -> pd.DataFrame:
        assert source.frame is not None
        return source.frame.rename(columns=str)

    @property
    def measures(self) -> Measures:
        return caption_measures(is_asked=self._model.prompt is None)

    @property
    def headlines(self) -> list[str]:
        return list(self.measures)

    def evaluation(self, given: tuple[Source, Path] | Source) -> Evaluation:
        """A source is a run's own evaluation rows."""
        if isinstance(given, Source):
            assert given.frame is not None
            rows, name = relocated(given.frame, self.settings), given.name
        else:
            rows, name = gather(*self._located(*given), given[0].name, Findings()), given[0].name
        return self.evaluate_rows(rows, name, Findings(), self.run.cache if self.run else None)

    def _located(self, source: Source, start: Path) -> tuple[pd.DataFrame, str | None]:
        hints, columns = self.hints, {name: self.settings.get(name) for name in ("image", "text")}
        captions = read_captions(source, hints, role="test", **columns)
        captions.near = [start if place == Path.cwd() else place for place in captions.near]
        frame, folder = locate(
            captions, None, "whole paths, or in a run with --test-images", "test", self._image_folders
        )
        if self._model.prompt is None:
            return frame.assign(prompt=self._prompts(Table(source.name, frame))), folder
        return frame[~is_later_turn(frame)].drop(columns="prompt", errors="ignore"), folder

    def evaluate_rows(self, captioned: pd.DataFrame, name: str, findings: Findings, cache: Path | None) -> Evaluation:
        """Test images are scored again by other runs and by the base, so their features are worth keeping."""
        results = self._write(captioned["image"].tolist(), prompts_of(captioned, self._model.prompt), {}, cache=cache)
        problems = {row: str(result) for row, result in enumerate(results) if isinstance(result, BadImage)}
        captioned = without_broken(captioned, problems, name, findings)
        written = [result[0] for result in results if not isinstance(result, BadImage)]
        evaluation = evaluate_outputs(captioned, scorer_of(captioned), written)
        return replace(evaluation, rows=captioned, units=image_units(captioned, self.settings.get("group")))

    def coco_results(self, given: tuple[Source, Path] | None) -> Any:
        """No references are needed. An image with no id of its own goes by its file's name."""
        rows, folder = self._located(*given) if given else (self._held(), None)
        rows = rows[rows["image"].notna() & ~rows["image"].duplicated()]
        pictures = [str(Path(folder or "", cell)) if isinstance(cell, str) else cell for cell in rows["image"]]
        names = [
            Path(cell).name if isinstance(cell, str) else row for cell, row in zip(pictures, rows.index, strict=True)
        ]
        results = zip(
            rows.get("image_id", names), self._write(pictures, prompts_of(rows, self._model.prompt), {}), strict=True
        )
        return plain(
            [
                {"image_id": number, "caption": result[0]}
                for number, result in results
                if not isinstance(result, BadImage)
            ]
        )

    def export(self, folder: Path, format: str = "", dtype: str = "", quantization: str | None = None) -> list[str]:
        if not isinstance(self._model, PretrainedCaptioner):
            copy_model(self._folder, folder)
            return []
        notes = FORMATS[format].write(Loaded(self._model.model, self._model.prompter.processor), folder, dtype, None)
        self._model.spec.save(folder)
        return notes

    def native(self) -> Any:
        return self._model.native()

    def playground(self) -> dict[str, Any]:
        usual, shown = self._model.decoding(), self._examples()
        start = {
            "strategy": "beam" if usual.get("num_beams") > 1 else "greedy",
            "num_beams": max(usual.get("num_beams"), 2),
            "max_new_tokens": usual.get("max_new_tokens"),
        }
        setup: dict[str, Any] = {
            "mode": "caption",
            "examples": [data_uri(image, 320) for _, image, _ in shown],
            "controls": {"start": start, "without": ["num_return_sequences"]},
        }
        if isinstance(self._model, PretrainedCaptioner):
            setup |= {
                "prompt": self._model.prompt or "",
                "prompts": None if self._model.prompt is not None else [prompt for *_, prompt in shown],
            }
        return setup

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The texts are an image, and perhaps a prompt."""
        model, settings = self._model, self._model.decoding(**{"num_beams": 1} | decoding)
        prompt = texts[1] if texts[1:] else model.prompt or ""
        content, image = played_picture(texts[0], lambda: [one[0] for one in self._examples()], model.image_side)
        if self._played[0] != content:  # A new prompt or setting need not wait for the vision tower.
            self._played = content, next(model.encoded([content]))[0]
        features = self._played[1]
        with seeded(settings.seed, self._device):
            [caption] = model.write(features[None], [prompt], settings)
        looks = model.looks(features, prompt, caption, image, "")
        yield {"caption": caption, "looks": looks, "cropped": model.crops(image)}

    def _examples(self) -> list[tuple[Picture, Any, str]]:
        """Return some evaluation rows' pictures, each with its thumbnail and its prompt."""
        held = self._held()
        held = held.iloc[sample_positions(len(held), _EXAMPLES, 0)]
        images = [image for batch in load_ahead(held["image"].tolist(), _EXAMPLES, 320) for image in batch]
        prompts = prompts_of(held, self._model.prompt) if len(held) else []
        return [one for one in zip(held["image"], images, prompts, strict=True) if not isinstance(one[1], BadImage)]

    def _held(self) -> pd.DataFrame:
        held = held_rows(self._folder)
        return relocated(held, self.settings) if len(held) else pd.DataFrame({"image": []})

    def _pictures(self, source: Source) -> tuple[list[Picture], pd.Index]:
        """A name that the kernel could not find may be one of the run's own images."""
        assert source.frame is not None

        def found(name: str) -> str:
            return next((str(path) for folder in self._image_folders if (path := Path(folder, name)).is_file()), name)

        frame, named = source.frame, self.settings.get("image")
        known = named if named and match_column(frame, named) else None
        cells = frame.iloc[:, 0] if frame.shape[1] == 1 else frame[image_column(Table(source.name, frame), known)]
        refuse_namesakes(cells, self._image_folders)
        return [
            found(cell) if isinstance(cell, str) else cell if isinstance(cell, bytes) else "" for cell in cells
        ], cells.index

    def _prompts(self, table: Table, given: Any = None) -> list[str]:
        rows, model = len(table.frame), self._model
        if given is not None:
            if not isinstance(model, PretrainedCaptioner):
                raise InputError(
                    "This captioner takes no prompt. Only one that started from a pretrained --model does."
                )
            prompts = [given] * rows if isinstance(given, str) else list(map(str, given))
            if len(prompts) != rows:
                raise InputError(f"prompt has {len(prompts):,} texts for {rows:,} images. Give one, or one for each.")
            return prompts
        if model.prompt is not None:
            return [model.prompt] * rows
        assert isinstance(model, PretrainedCaptioner) and model.spec.prompt_column
        if table.frame.shape[1] == 1:
            raise InputError(
                'This model was trained with a prompt for each image. Add prompt="...", '
                f"or give a table with the column {model.spec.prompt_column}."
            )
        is_pairs = list(map(str, table.frame.columns)) == ["0", "1"]
        return read_prompts(table, "1" if is_pairs else model.spec.prompt_column)

    def _write(
        self,
        pictures: list[Picture],
        prompts: list[str],
        decoding: dict[str, Any],
        *,
        scored: bool = False,
        cache: Path | None = None,
    ) -> list[tuple[str, float] | BadImage]:
        """An image that follows itself, as with several questions, is encoded once."""
        model, settings = self._model, self._model.decoding(**decoding)
        runs = [(picture, len(list(same))) for picture, same in groupby(pictures)]
        encoder: Describer | FeatureCache = model
        if cache and isinstance(model, PretrainedCaptioner) and os.access(cache, os.W_OK):
            encoder = FeatureCache(cache, model.vision)
        batches = encoder.encoded([picture for picture, _ in runs])
        encoded = (one for batch in batches for one in self._unless_cancelled(batch))
        rows = zip(
            (one for one, (_, count) in zip(encoded, runs, strict=True) for _ in range(count)), prompts, strict=True
        )
        results: list[tuple[str, float] | BadImage] = []
        with seeded(settings.seed, self._device):
            while batch := list(islice(rows, self._batch_size)):
                good = [row for row in batch if not isinstance(row[0], BadImage)]
                written: list[tuple[str, float]] = []
                if good:
                    arguments = torch.stack([one for one, _ in good]), [prompt for _, prompt in good], settings
                    written = (
                        model.write_scored(*arguments)
                        if scored
                        else [(text, math.nan) for text in model.write(*arguments)]
                    )
                results += [one if isinstance(one, BadImage) else written.pop(0) for one, _ in batch]
        return results

    def _unless_cancelled(self, batch: list[Any]) -> list[Any]:
        self.check_cancelled()
        return batch
