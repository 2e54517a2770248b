"""What training shows and leaves: the views of each evaluation, and the verdict."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.text import shortened
from nbtrain.data import snapshots
from nbtrain.data.images import data_uri
from nbtrain.data.split import sample_positions
from nbtrain.engines.caption.data import are_short_answers, image_units, prompts_of
from nbtrain.engines.caption.describer import Describer
from nbtrain.engines.caption.features import Images
from nbtrain.engines.caption.metrics import caption_measures, constant_caption, evaluate_outputs, scorer_of
from nbtrain.engines.caption.words import join_words
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Measures, Metrics
from nbtrain.training.loop import Outcome
from nbtrain.training.reporter import Reporter, panel_table, project
from nbtrain.training.results import PREDICTIONS
from nbtrain.training.stage import Judged, conclude
from nbtrain.training.verdict import Baseline, Headline

_GALLERY, _LOOKS, _MAP_POINTS = 8, 6, 400


class Views:
    def __init__(self, model: Describer, held: Images, seed: int, report: Reporter) -> None:
        self._model, self._held, self._seed, self._report = model, held, seed, report
        self._shown = sample_positions(len(held.captioned), _GALLERY, seed)
        self._shown_images = held.load(self._shown, model.image_side)

    def show(self, step: int, state: dict[str, Any], evaluation: Evaluation, vectors: tuple[np.ndarray, ...]) -> None:
        assert evaluation.predictions is not None
        if not np.isfinite(evaluation.metrics["loss"]):
            return
        shown = evaluation.predictions.iloc[self._shown]
        with self._report.view("Samples"):
            self._gallery(step, shown)
        with self._report.view("Attention"):
            self._attention(step, shown[:_LOOKS])
        with self._report.view("Embeddings"):
            self._map(step, state, vectors, evaluation.predictions["score"].to_numpy())

    def _gallery(self, step: int, shown: pd.DataFrame) -> None:
        table = {
            "image": [{"image": data_uri(image, 200)} for image in self._shown_images],
            "caption": shown["prediction"].tolist(),
            **({"prompt": shown["prompt"].tolist()} if "prompt" in shown else {}),
            "references": ["\n".join(several[:3]) for several in shown["truth"]],
            "CIDEr": shown["score"].tolist(),
        }
        self._report.samples(step, [panel_table("Evaluation images", pd.DataFrame(table), "gallery")])

    def _attention(self, step: int, shown: pd.DataFrame) -> None:
        rows, model = self._shown[: len(shown)], self._model
        if self._held.cached:
            features = list(self._held.cached_features(rows))
        else:
            pictures = self._held.captioned["image"].iloc[rows].tolist()
            features = [one for batch in model.encoded(pictures) for one in batch]
        titles = shown["prompt"] if "prompt" in shown else [several[0] for several in shown["truth"]]
        parts = zip(
            features, prompts_of(shown, model.prompt), shown["prediction"], self._shown_images, titles, strict=False
        )
        if looks := list(filter(None, (model.looks(*part) for part in parts))):
            self._report.attention(step, looks)

    def _map(self, step: int, state: dict[str, Any], vectors: tuple[np.ndarray, ...], ciders: np.ndarray) -> None:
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


@dataclass
class Result(Judged):
    train: pd.DataFrame
    held: pd.DataFrame
    was_trained_before: bool
    units: np.ndarray | None = None

    @property
    def measures(self) -> Measures:
        return caption_measures(is_asked="prompt" in self.held)

    def headlines(self, metrics: Metrics) -> list[Headline]:
        if "prompt" not in self.held:
            return [Headline("cider", len(self.held), "image", "CIDEr")]
        if are_short_answers(self.train["captions"].explode()):
            return [Headline("exact_match", len(self.held), called="Exact match")]
        return [Headline("cider", len(self.held), called="CIDEr")]

    def baselines(self, before: Metrics) -> list[Baseline]:
        constant = join_words(constant_caption(self.train))
        tally = evaluate_outputs(self.held, scorer_of(self.held), [constant] * len(self.held)).tally
        simple = [
            Baseline.of(self.measures, name, tally, f'always saying "{constant}" gives') for name in self.measures
        ]
        return simple + [Baseline.before(name, before) for name in self.measures if self.was_trained_before]


def finish(
    outcome: Outcome,
    train: Images,
    held: Images,
    group: str | None,
    context: Context,
    *,
    was_trained_before: bool = False,
) -> Metrics:
    if not context.is_main:
        return {}
    result = Result(train.captioned, held.captioned, was_trained_before, image_units(held.captioned, group))
    metrics = conclude(result, outcome, context, also=result.measures)
    if warning := collapse_warning(snapshots.load(context.folder / PREDICTIONS)):
        context.report.warning(warning)
    return metrics | {"train_images": train.captioned["image"].nunique()}


def collapse_warning(predictions: pd.DataFrame) -> str | None:
    """Warn of captions that are all alike, unless the references are as uniform."""
    (text, count), variety = Counter(predictions["prediction"]).most_common(1)[0], predictions["prediction"].nunique()
    true_variety = len({several[0] for several in predictions["truth"]})
    if len(predictions) < 10 or variety > max(true_variety / 8, 1) or true_variety < 3:
        return None
    return (
        f'The captions have collapsed: {count:,} of {len(predictions):,} images get "{text}". '
        "Train for more --epochs, or check that the captions belong to their images."
    )
