"""The heads that read a row's other columns beside its text."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.data.findings import Findings
from nbtrain.data.split import sample_positions
from nbtrain.engines.finetune import features, lexical
from nbtrain.engines.finetune.fusion import FILE, Fused, Fusion, fitted_fusion
from nbtrain.engines.finetune.heads.base import Examples
from nbtrain.engines.finetune.heads.whole_text import ClassifyHead, MultilabelHead, RegressHead, WholeTextHead, rescale
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.ridge import fit_ridge, standardised
from nbtrain.engines.finetune.tasks.columns import SHUFFLED, WithColumns
from nbtrain.export.formats.pretrained import Loaded
from nbtrain.models.mean_pooling import has_mean_pooling
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Tally
from nbtrain.training.layout import Batch, model_inputs
from nbtrain.training.objective import on_device

_FITTED_ROWS, _FOREST_ROWS, _FOREST_OUTPUTS, _TEXT_SCORES = 5000, 10_000, 30, 8
_TEXT_SHARE = 0.1
"""The weight of the classifier's own loss. It keeps that a sound model of the text alone, and moves the rest little."""


class ColumnsHead(WholeTextHead):
    task: WithColumns
    fusion: Fusion | None = None
    """None in an ONNX export, whose graph holds it."""
    _weighs_columns = False

    @property
    def network(self) -> Any:
        return self.model if self.fusion is None else Fused(self.model, self.fusion)

    @property
    def fast_paths(self) -> tuple[str, ...]:
        return ("used-rows", "layers", *["last-layer"] * has_mean_pooling(self.model.config))

    def fitted_weights(self) -> list[Any]:
        assert self.fusion
        return [*super().fitted_weights(), *self.fusion.parameters()]

    def texts(self, frame: pd.DataFrame) -> pd.DataFrame:
        return self.task.with_prose(frame)[self.task.text]

    def take_options(self, train: Examples, options: FinetuneOptions, context: Context, findings: Findings) -> None:
        super().take_options(train, options, context, findings)
        self._weighs_columns = True

    def fit_to_vectors(
        self, train: Examples, found: tuple[np.ndarray, torch.Tensor] | None, options: FinetuneOptions, context: Context
    ) -> None:
        context.report.progress("Fitting the columns")
        with context.preparing():
            if found is None:
                self.model.eval()
                rows = sample_positions(len(train.frame), _FITTED_ROWS, options.seed)
                found = rows, torch.from_numpy(self.embed(train.frame.iloc[rows])).to(self.model.device)
            (rows, vectors), kinds = found, self.task.features
            targets = self.target_matrix(train.targets[rows])
            of_text = fit_ridge(standardised(vectors.cpu().numpy()), targets).left_out
            of_text = of_text[:, np.argsort(-of_text.var(axis=0))[:_TEXT_SCORES]]
            encoding = features.fit_encoding(features.values_of(train.frame.iloc[rows], kinds), targets, of_text)
            self.task = dataclasses.replace(self.task, encoding=context.ranks.gather(encoding)[0])
            columns = torch.from_numpy(self._columns(train)[rows]).to(vectors.device)
            losses = self.probe_losses(train, rows, vectors.device)
            self.fusion = fitted_fusion(vectors, columns, features.owners(self.task.encoding), targets, losses)

    def load_weights(self, folder: Path) -> None:
        if (folder / FILE).exists():
            self.fusion = Fusion.load(folder).to(self.model.device)

    def save_weights(self, folder: Path) -> None:
        assert self.fusion
        self.fusion.save(folder)

    def to_export(self) -> Loaded:
        fusion = self.fusion
        assert fusion
        example = {"columns": torch.rand(3, len(features.owners(self.task.encoding)))}
        return dataclasses.replace(super().to_export(), onnx_inputs=example, around=lambda model: Fused(model, fusion))

    def training_batch(self, examples: Examples, rows: np.ndarray, *arguments: Any) -> tuple[Batch, float]:
        batch, weight = super().training_batch(examples, rows, *arguments)
        return batch | {"columns": torch.from_numpy(self._columns(examples)[rows])}, weight

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        output = model(**model_inputs(batch), columns=batch["columns"])
        of_text = self.loss_of(output["of_text"].float(), batch, doubts=False)
        return self.loss_of(output["logits"], batch, doubts=model.training) + _TEXT_SHARE * (of_text - of_text.detach())

    def logits_of(self, examples: Examples, rows: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
        inputs = self.inputs(examples, rows) | {"columns": torch.from_numpy(self._columns(examples)[rows])}
        output = self.network(**on_device(inputs, self.model.device))
        if self.fusion is None:
            return output.logits, np.zeros((len(rows), 1))
        return output["logits"], output["vectors"].cpu().numpy()

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        """In training, also answer as if each further text in turn were another row's."""
        outputs = super().infer(examples, rows)
        for name in features.prose_among(self.task.features) if self._weighs_columns else ():
            cells = examples.frame[name].iloc[_others(len(examples.frame))[rows]].array
            changed = self.examples(examples.frame.iloc[rows].assign(**{name: cells}), labelled=False)
            shuffled = self._kept(name, self.logits_of(changed, np.arange(len(rows)))[0])
            for row, (kept, _) in enumerate(outputs):
                kept |= {key: values[row] for key, values in shuffled.items()}
        return outputs

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        """The same for the text and the other columns, which needs only the fusion."""
        tally = super().tally(examples, outputs)
        if not self._weighs_columns or self.fusion is None:
            return tally
        vectors, columns = np.stack(self.vectors(examples, outputs)), self._columns(examples)
        others, owners = _others(len(vectors)), features.owners(self.task.encoding)
        changes = {self.task.text[0]: (vectors[others], columns)}
        for name in set(self.task.features) - set(features.prose_among(self.task.features)):
            changes[name] = vectors, np.where(owners == name, columns[others], columns)
        for name, arrays in changes.items():
            tally |= self._kept(name, self.fusion(*(torch.from_numpy(one).to(self.model.device) for one in arrays)))
        return tally

    def _kept(self, name: str, logits: torch.Tensor) -> Tally:
        place, kept = self.task.inputs.index(name), self.read(logits.float().cpu().double(), None)
        return {f"{SHUFFLED}{place}": kept[self.task.answer_array]}

    def _columns(self, examples: Examples) -> np.ndarray:
        if examples.columns is None:
            values = features.values_of(examples.frame, self.task.features)
            examples.columns = features.encoded(values, self.task.encoding, len(examples.frame))
        return examples.columns

    def simple_scores(self, train: Examples, held: Examples) -> dict[str, np.ndarray]:
        """Give the baselines the same columns. Trees suit those better than a linear model does."""
        from sklearn.ensemble import RandomForestRegressor

        texts, asked = (lexical.texts_of(self.texts(side.frame), self.task.text) for side in (train, held))
        rows = lexical.affordable_rows(texts, len(self.task.classes) or 1)
        texts, targets = [texts[row] for row in rows], self.target_matrix(train.targets[rows])
        columns = self._columns(train)[rows], self._columns(held)
        words = lexical.in_words(len(rows), len(train.frame), "and the columns ")
        scores = {words: lexical.ridge_scores(texts, targets, asked, columns)}
        if len(texts) > 2 and targets.shape[1] <= _FOREST_OUTPUTS:
            of_learned, of_asked = lexical.cross_fitted_scores(texts, targets, asked)
            forest = RandomForestRegressor(
                50, min_samples_leaf=2, max_features=0.5, max_samples=min(len(texts), _FOREST_ROWS), random_state=0
            ).fit(np.hstack([of_learned, columns[0]]), targets.squeeze(1) if targets.shape[1] == 1 else targets)
            found = forest.predict(np.hstack([of_asked, columns[1]])).reshape(len(asked), -1)
            scores["a random forest on the columns and TF-IDF's scores gives"] = found
        return scores

    def playground(self) -> dict[str, Any]:
        task = self.task
        common = {part["column"]: [one for one in part.get("values", []) if one][:20] for part in task.encoding}
        return super().playground() | {
            "fields": task.inputs,
            "values": [""] * len(task.inputs),
            "choices": [common.get(name, []) for name in task.inputs],
            "hints": [task.features.get(name, [""])[0] for name in task.inputs],
            "texts": len(task.text),
        }


def _others(rows: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)


class ClassifyWithColumns(ColumnsHead, ClassifyHead):
    task: Any


class MultilabelWithColumns(ColumnsHead, MultilabelHead):
    task: Any


class RegressWithColumns(ColumnsHead, RegressHead):
    task: Any

    def opened(self, model: Any) -> None:
        if self.fusion:
            rescale(self.fusion.linear, self.task.target_spread, self.task.target_mean)
            rescale(self.fusion.output, self.task.target_spread, 0.0)
        super().opened(model)
