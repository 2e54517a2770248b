"""Use a captioner."""

import base64
import binascii
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.data import snapshots
from nbtrain.data.captions import image_column, read_captions
from nbtrain.data.findings import Findings
from nbtrain.data.images import BadImage, Picture, data_uri, load_ahead, load_image
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.splits import sample_positions
from nbtrain.data.tables import Table
from nbtrain.data.tables.columns import match_column
from nbtrain.engines.base import Predictor
from nbtrain.engines.caption.data.grouping import gather, label_of, without_broken
from nbtrain.engines.caption.data.locating import locate
from nbtrain.engines.caption.data.words import join_words
from nbtrain.engines.caption.evaluation import cider_interval, evaluate_outputs, scorer_of
from nbtrain.engines.caption.model.captioner import Captioner
from nbtrain.engines.caption.model.features import encoded
from nbtrain.models.exports.record import copy_model
from nbtrain.models.generation import seeded
from nbtrain.training.options import RUN_PREFIX
from nbtrain.training.progress import Evaluation
from nbtrain.training.ranks import torch_device
from nbtrain.training.reporter import plain
from nbtrain.training.results import EVAL_ROWS

_EXAMPLES = 8


class CaptionPredictor(Predictor):
    def __init__(self, folder: Path, device: str, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self._folder, self._settings = folder, settings
        self._image_folders = [
            settings[name] for name in ("test_images", "eval_images", "images") if settings.get(name)
        ]
        # A decoder class of this run or of the one that it went on from is the user's own code.
        trusted = any(map(settings.get, ("trust_remote_code", "decoder"))) or str(settings.get("model")).startswith(
            RUN_PREFIX
        )
        self._model = Captioner.load(folder, trusted).to(torch_device(device))

    def predict(self, source: Source, **decoding: Any) -> pd.DataFrame:
        """An image that cannot be read keeps its place, with no prediction and the reason under `error`."""
        pictures, index = self._pictures(source)
        results = self._write(pictures, decoding)
        problems = [str(result) if isinstance(result, BadImage) else None for result in results]
        if results and all(problems):
            raise InputError(f"The image {label_of(pictures[0], index[0])} {problems[0]}.")
        table = {
            "image": [picture if isinstance(picture, str) else None for picture in pictures],
            "prediction": [None if isinstance(result, BadImage) else join_words(result[0]) for result in results],
            "score": [math.nan if isinstance(result, BadImage) else math.exp(result[1]) for result in results],
        }
        errors = {"error": [problem and f"The image {problem}." for problem in problems]} if any(problems) else {}
        return pd.DataFrame(table | errors, index=index)

    def embed(self, source: Source) -> np.ndarray:
        """The mean of the encoder's features. NaN for an image that cannot be read."""
        pictures, encoder = self._pictures(source)[0], self._model.encoder
        vectors = np.full((len(pictures), encoder.width), np.nan, dtype=np.float32)
        for row, features in enumerate(item for batch in encoded(encoder, pictures, True) for item in batch):
            self.check_cancelled()
            vectors[row] = np.nan if isinstance(features, BadImage) else features[0].float().numpy()
        return vectors

    def evaluate(self, given: tuple[Source, Path]) -> dict[str, Any]:
        return self.metrics_of(self.evaluation(given))

    def metrics_of(self, evaluation: Evaluation) -> dict[str, Any]:
        assert evaluation.predictions is not None
        return evaluation.with_rows() | self.own_metrics(evaluation) | cider_interval(evaluation.predictions)

    def evaluation(self, given: tuple[Source, Path] | Source) -> Evaluation:
        """A source is a run's own evaluation rows."""
        if isinstance(given, Source):
            assert given.frame is not None
            return self.evaluate_rows(self._moved(given.frame), given.name, Findings())
        return self.evaluate_rows(gather(*self._located(*given), given[0].name, Findings()), given[0].name, Findings())

    def _located(self, source: Source, start: Path) -> tuple[pd.DataFrame, str | None]:
        hints, columns = ReadHints.of(self._settings), {name: self._settings.get(name) for name in ("image", "text")}
        captions = read_captions(source, hints, role="test", **columns)
        captions.near = [start if place == Path.cwd() else place for place in captions.near]
        return locate(captions, None, "whole paths, or in a run with --test-images", "test", self._image_folders)

    def evaluate_rows(self, captioned: pd.DataFrame, name: str, findings: Findings) -> Evaluation:
        results = self._write(captioned["image"].tolist(), {})
        problems = {row: str(result) for row, result in enumerate(results) if isinstance(result, BadImage)}
        captioned = without_broken(captioned, problems, name, findings)
        return evaluate_outputs(
            captioned, scorer_of(captioned), [result[0] for result in results if not isinstance(result, BadImage)]
        )

    def coco_results(self, given: tuple[Source, Path] | None) -> Any:
        """No references are needed. An image with no id of its own goes by its file's name."""
        rows, folder = self._located(*given) if given else (self._held(), None)
        rows = rows[rows["image"].notna() & ~rows["image"].duplicated()]
        pictures = [str(Path(folder or "", cell)) if isinstance(cell, str) else cell for cell in rows["image"]]
        names = [
            Path(cell).name if isinstance(cell, str) else row for cell, row in zip(pictures, rows.index, strict=True)
        ]
        results = zip(rows.get("image_id", names), self._write(pictures, {}), strict=True)
        return plain(
            [
                {"image_id": number, "caption": join_words(result[0])}
                for number, result in results
                if not isinstance(result, BadImage)
            ]
        )

    def export(self, folder: Path) -> None:
        copy_model(self._folder, folder)

    def native(self) -> Any:
        return self._model

    def playground(self) -> dict[str, Any]:
        spec, held = self._model.spec, self._held()
        pictures = held["image"].iloc[sample_positions(len(held), _EXAMPLES, 0)].tolist()
        images = [image for batch in load_ahead(pictures, _EXAMPLES, 320) for image in batch]
        start = {
            "strategy": "beam" if spec.num_beams > 1 else "greedy",
            "num_beams": max(spec.num_beams, 2),
            "max_new_tokens": spec.max_words + 1,
        }
        return {
            "mode": "caption",
            "examples": [data_uri(image, 320) for image in images if not isinstance(image, BadImage)],
            "controls": {"start": start, "without": ["num_return_sequences"]},
        }

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The text is an image as a data URI, and never a path."""
        model, settings = self._model, self._model.decoding(**{"num_beams": 1} | decoding)
        try:
            image = load_image(base64.b64decode(texts[0].partition(",")[2]), model.encoder.spec.size)
        except (BadImage, binascii.Error) as problem:
            raise InputError(f"The image {problem}.") from None
        features = model.encoder.features(model.encoder.pixels([image]))
        with seeded(settings.seed, model.device):
            [(words, _)] = model.write(features, settings)
        yield {"caption": join_words(words), "looks": model.looks(features[0], words, image, "")}

    def _held(self) -> pd.DataFrame:
        """The evaluation rows of the stage that this model lies in. An export has none."""
        found = [parent / EVAL_ROWS for parent in self._folder.parents[:4] if (parent / EVAL_ROWS).exists()]
        return self._moved(snapshots.load(found[0])) if found else pd.DataFrame({"image": []})

    def _moved(self, held: pd.DataFrame) -> pd.DataFrame:
        """The rows name their images where they lay in training, and the project may have moved since."""

        def found(image: Picture) -> Picture:
            if not isinstance(image, str) or Path(image).exists():
                return image
            ends = [Path(*Path(image).parts[start:]) for start in range(1, len(Path(image).parts))]
            places = (Path(folder, end) for end in ends for folder in folders)
            return next((str(place) for place in places if place.is_file()), image)

        folders = list(filter(None, [self._settings.get("eval_images") or self._settings.get("images")]))
        return held.assign(image=pd.Series(list(map(found, held["image"])), dtype=object).to_numpy())

    def _pictures(self, source: Source) -> tuple[list[Picture], pd.Index]:
        """A name that the kernel could not find may be one of the run's own images."""
        assert source.frame is not None

        def found(name: str) -> str:
            return next((str(path) for folder in self._image_folders if (path := Path(folder, name)).is_file()), name)

        frame, named = source.frame, self._settings.get("image")
        known = named if named and match_column(frame, named) else None
        cells = frame.iloc[:, 0] if frame.shape[1] == 1 else frame[image_column(Table(source.name, frame), known)]
        return [
            found(cell) if isinstance(cell, str) else cell if isinstance(cell, bytes) else "" for cell in cells
        ], cells.index

    def _write(self, pictures: list[Picture], decoding: dict[str, Any]) -> list[tuple[list[str], float] | BadImage]:
        model, settings = self._model, self._model.decoding(**decoding)
        results: list[tuple[list[str], float] | BadImage] = []
        with seeded(settings.seed, model.device):
            for batch in encoded(model.encoder, pictures, model.pooled):
                self.check_cancelled()
                good = [features for features in batch if not isinstance(features, BadImage)]
                written = iter(model.write(torch.stack(good), settings) if good else ())
                results += [features if isinstance(features, BadImage) else next(written) for features in batch]
        return results
