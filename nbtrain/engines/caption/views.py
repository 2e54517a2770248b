"""The gallery, attention and embedding views of each evaluation."""

from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.text import shortened
from nbtrain.data.images import data_uri
from nbtrain.data.splits import sample_positions
from nbtrain.engines.caption.model.captioner import Captioner
from nbtrain.engines.caption.model.images import Images
from nbtrain.training.projection import project
from nbtrain.training.reporter import Reporter, panel_table

_GALLERY, _LOOKS, _MAP_POINTS = 8, 6, 400


class Views:
    def __init__(self, model: Captioner, held: Images, seed: int, report: Reporter) -> None:
        self._model, self._held, self._seed, self._report = model, held, seed, report
        self._shown = sample_positions(len(held.captioned), _GALLERY, seed)
        self._shown_images = held.load(self._shown, model.encoder.spec.size)

    def gallery(self, step: int, captions: tuple[list[str], ...], predictions: pd.DataFrame) -> None:
        shown, report = predictions.iloc[self._shown], self._report
        table = {
            "image": [{"image": data_uri(image, 200)} for image in self._shown_images],
            "caption": shown["prediction"].tolist(),
            "references": ["\n".join(several[:3]) for several in shown["truth"]],
            "CIDEr": shown["score"].tolist(),
        }
        report.samples(step, [panel_table("Evaluation images", pd.DataFrame(table), "gallery")])
        features = self._held.features(self._shown[:_LOOKS], self._model)
        parts = zip(features, self._shown, self._shown_images, shown["truth"], strict=False)
        looks = [self._model.looks(own, captions[row], image, truth[0]) for own, row, image, truth in parts]
        if any(looks):
            report.attention(step, list(filter(None, looks)))

    def map(self, step: int, state: dict[str, Any], vectors: tuple[np.ndarray, ...], ciders: np.ndarray) -> None:
        rows, report = sample_positions(len(self._held.captioned), _MAP_POINTS, self._seed), self._report
        if "points" not in state:
            points = {
                "rows": rows,
                "texts": [shortened(several[0], 160) for several in self._held.captioned["captions"].iloc[rows]],
                "images": [
                    data_uri(image, 72)
                    for part in np.array_split(rows, -(-len(rows) // 32))
                    for image in self._held.load(part, 72)
                ],
                "meaning": "CIDEr",
            }
            state["points"] = report.document(points)
        previous = state.get("places")
        places = project(np.stack([vectors[row] for row in rows]), previous and np.array(previous))
        state["places"] = places.round(2).tolist()
        report.embeddings(step, state["points"], places, ciders[rows].round(2))
