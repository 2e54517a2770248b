"""Train, save and use the model of an engine for a table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from transformers import set_seed

from nbtrain.core.errors import InputError
from nbtrain.core.text import figure
from nbtrain.data.findings import Findings
from nbtrain.data.sources import Source
from nbtrain.data.split import Split
from nbtrain.data.values import typed
from nbtrain.engines.predictor import Predictor
from nbtrain.engines.table.data import TableOptions, labelled_rows, table_with
from nbtrain.models.folders import copy_model, read_notes, write_notes
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Measures, Metrics, columns_of, mean_of
from nbtrain.training.fit import fit
from nbtrain.training.layout import Batch
from nbtrain.training.objective import Objective
from nbtrain.training.ranks import join, torch_device
from nbtrain.training.reporter import panel_table, plain, with_row_names
from nbtrain.training.results import record_split
from nbtrain.training.stage import Judged, conclude, resumed_model
from nbtrain.training.verdict import Baseline, Headline

if TYPE_CHECKING:
    from nbtrain.engines.table.engine import Notes, TableEngine

_WEIGHTS = "model.safetensors"
_INFERENCE_ROWS, _SHOWN_ROWS = 1024, 20


@dataclass
class TableModel:
    """An engine's module, with what its folder says besides the weights."""

    engine: "TableEngine"
    module: torch.nn.Module
    features: list[str]
    label: str
    notes: "Notes"

    @classmethod
    def load(cls, engine: "TableEngine", folder: Path) -> "TableModel":
        saved = read_notes(folder, engine.name) or {}
        model = cls(engine, engine.call("build", saved["notes"]), **saved)
        safetensors.torch.load_model(model.module, folder / _WEIGHTS)
        return model

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_model(self.module, str(folder / _WEIGHTS))
        write_notes(folder, self.engine.name, {"features": self.features, "label": self.label, "notes": self.notes})

    @torch.no_grad()
    def outputs(self, rows: pd.DataFrame) -> torch.Tensor:
        device = next(self.module.parameters()).device
        chunks = (rows[start : start + _INFERENCE_ROWS] for start in range(0, len(rows), _INFERENCE_ROWS))
        return torch.cat([self.module(self.encoded(chunk).to(device)).float().cpu() for chunk in chunks])

    def encoded(self, rows: pd.DataFrame) -> torch.Tensor:
        inputs: torch.Tensor = self.engine.call("encode", rows[self.features], self.notes)
        if len(unfit := (~inputs.isfinite()).nonzero()):
            raise InputError(
                f"{type(self.engine).__name__}.encode gave NaN or infinity for the row with the index "
                f"{rows.index[int(unfit[0, 0])]}. Mend that row, or have encode fill in such values."
            )
        return inputs

    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        losses: torch.Tensor = self.engine.call("losses", outputs, targets)
        if losses.shape != targets.shape[:1]:
            raise InputError(
                f"{type(self.engine).__name__}.losses must give one loss for each row, and it gave the shape "
                f"{tuple(losses.shape)} for outputs of {tuple(outputs.shape)} and targets of {tuple(targets.shape)}. "
                'With torch\'s own losses, pass reduction="none".'
            )
        return losses

    def predictions(self, outputs: torch.Tensor, index: pd.Index) -> pd.DataFrame:
        predictions: pd.DataFrame = self.engine.call("predictions", outputs, self.notes)
        return predictions.set_axis(index)

    def evaluation(self, rows: pd.DataFrame) -> Evaluation:
        outputs, labels = self.outputs(rows), rows[self.label]
        losses = self.losses(outputs, self.engine.call("targets", labels, self.notes)).numpy()
        predictions = self.predictions(outputs, rows.index).assign(truth=labels.to_numpy(), loss=losses)
        return Evaluation.of({**self.engine.measures, "loss": mean_of("loss", is_share=False)}, predictions)


def train(engine: "TableEngine", options: TableOptions, split: Split, context: Context) -> Metrics:
    assert options.features and options.label
    device = join(context, even_alone=bool(options.deepspeed))
    record_split(context, len(split.train), split.eval)
    if resumed := resumed_model(context):
        model = TableModel.load(engine, resumed)
    else:
        set_seed(options.seed)
        notes = plain(engine.call("describe", split.train[options.features], split.train[options.label], options))
        model = TableModel(engine, engine.call("build", notes), options.features, options.label, notes)
    objective = TableObjective(model, split, options, context)
    outcome = fit(objective, options, context, device)
    return conclude(objective, outcome, context) if context.is_main else {}


class TableObjective(Objective, Judged):
    def __init__(self, model: TableModel, split: Split, options: TableOptions, context: Context) -> None:
        assert options.best_by
        self._model, self._engine, self._split, self._report = model, model.engine, split, context.report
        self.model, self.best_by = model.module, options.best_by
        self.units = split.units
        self.lengths, self.eval_rows = np.ones(len(split.train), dtype=int), len(split.eval)
        self._targets = self._engine.call("targets", split.train[model.label], model.notes)

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        inputs = self._model.encoded(self._split.train.iloc[rows])
        return {"inputs": inputs, "targets": self._targets[rows]}, len(rows)

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self._model.losses(model(batch["inputs"]).float(), batch["targets"]).sum()

    def evaluate(self, step: int) -> Evaluation:
        evaluation = self._model.evaluation(self._split.eval)
        assert evaluation.predictions is not None
        rows = np.argsort(-evaluation.tally["loss"], kind="stable")[:_SHOWN_ROWS]
        worst = evaluation.predictions[["truth", "prediction", "loss"]].iloc[rows].astype({"truth": str})
        self._report.samples(step, [panel_table("Worst-scored evaluation rows", with_row_names(worst))])
        return evaluation

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        if weights is not None:
            raise InputError("An engine for a table does not train under ZeRO-3. Use --deepspeed 2.")
        self._model.save(models / "model")

    @property
    def measures(self) -> Measures:
        return self._engine.measures

    def headlines(self, metrics: Metrics) -> list[Headline]:
        return [Headline(next(iter(self.measures)), self.eval_rows)]

    def baselines(self, before: Metrics) -> list[Baseline]:
        """Return the engine's simple methods, or else the untrained model."""
        name = next(iter(self.measures))
        train, held, features, label = self._split.train, self._split.eval, self._model.features, self._model.label
        simple = []
        for words, guesses in self._engine.call("baselines", train[features], train[label], held[features]).items():
            guessed = guesses if isinstance(guesses, pd.DataFrame) else pd.DataFrame({"prediction": list(guesses)})
            tally = columns_of(guessed) | {"truth": held[label].to_numpy()}
            simple.append(Baseline.of(self.measures, name, tally, f"{words} gives"))
        return simple or [Baseline.before(name, before)]


class TablePredictor(Predictor):
    def __init__(self, engine: "TableEngine", folder: Path, device: str, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._folder, self._model = folder, TableModel.load(engine, folder)
        self._model.module.to(torch_device(device)).eval()

    def answers(self, source: Source) -> pd.DataFrame:
        rows = self.rows(source)
        if rows.empty:
            return pd.DataFrame({"prediction": pd.Series(dtype=object)})
        return self._model.predictions(self._model.outputs(rows), rows.index)

    def rows(self, source: Source) -> pd.DataFrame:
        return table_with(source, self._model.features, self._model.label, self.hints).frame

    @property
    def measures(self) -> Measures:
        return self._model.engine.measures

    def evaluation(self, source: Source) -> Evaluation:
        model = self._model
        rows = labelled_rows(source, model.features, model.label, self.hints, Findings())
        return replace(model.evaluation(rows), rows=rows)

    def export(self, folder: Path, format: str) -> None:
        copy_model(self._folder, folder)

    def native(self) -> Any:
        return self._model.module

    def playground(self) -> dict[str, Any]:
        return {"mode": "predict", "fields": self._model.features, "starter": ""}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        cells = {
            name: typed(pd.Series([text], dtype=object)) for name, text in zip(self._model.features, texts, strict=True)
        }
        [prediction] = self.answers(Source("the row", frame=pd.DataFrame(cells).infer_objects()))["prediction"]
        yield {"result": {"headline": figure(prediction) if isinstance(prediction, float) else str(prediction)}}
