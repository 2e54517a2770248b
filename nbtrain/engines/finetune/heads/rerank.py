"""The head that scores a query and a passage together."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification

from nbtrain.data.findings import Findings
from nbtrain.engines.finetune.heads.base import SHOWN_ROWS, Examples
from nbtrain.engines.finetune.heads.search import SearchHead
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.tasks.rerank import RETRIEVED, USUAL_NEGATIVES, Candidates, Rerank
from nbtrain.models.tokenizers import load_config
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics, Tally
from nbtrain.training.layout import Batch, model_inputs
from nbtrain.training.objective import on_device
from nbtrain.training.reporter import Reporter, panel_table, with_row_names
from nbtrain.training.verdict import Baseline

_GENTLER = 0.3
"""Of the usual rate, for a model that ranks already."""


class RerankHead(SearchHead):
    """The token rows are the candidates, which begin with the frame's own rows."""

    task: Rerank
    auto_class = AutoModelForSequenceClassification
    own_fast_paths = ("last-layer",)

    def configure(self, config: Any) -> None:
        config.id2label, config.label2id = {0: "relevance"}, {"relevance": 0}
        config.pad_token_id, config.problem_type = self.tokenizer.pad_token_id, None
        # So that CrossEncoder gives the scores that `predict` gives.
        config.sentence_transformers = {"activation_fn": "torch.nn.modules.linear.Identity"}
        vars(config).pop("sbert_ce_default_activation_function", None)

    def to_train(self, frame: pd.DataFrame, options: FinetuneOptions, context: Context) -> Examples:
        candidates = Candidates.of(frame, self.task)
        each = USUAL_NEGATIVES * bool(candidates.gains.all()) if options.negatives is None else options.negatives
        context.record_choices({"negatives": each})
        return self._examples(frame, candidates.with_negatives(self.passages, each) if each else candidates, context)

    def to_evaluate(self, frame: pd.DataFrame, context: Context | None) -> Examples:
        candidates = Candidates.of(frame, self.task)
        if self.has_corpus or candidates.gains.all():
            candidates = candidates.with_retrieved(self.passages, RETRIEVED)
        return self._examples(frame, candidates, context)

    def _examples(self, frame: pd.DataFrame, candidates: Candidates, context: Context | None) -> Examples:
        examples = self.examples(frame, self.tokens_of(candidates.pairs, context), labelled=False)
        return dataclasses.replace(examples, targets=candidates)

    def take_options(self, train: Examples, options: FinetuneOptions, context: Context, findings: Findings) -> None:
        if mined := len(train.targets.pairs) - train.targets.rows:
            findings.notes.append(f"BM25 found {mined:,} passages that no row judges, which are learned as negatives.")

    def is_trained_already(self, options: FinetuneOptions) -> bool:
        return not getattr(self.model, "new_modules", True)

    def default_lr(self, config: Any, options: FinetuneOptions) -> float:
        usual = super().default_lr(config, options)
        is_ranker = (
            not options.from_scratch and load_config(str(options.model), options.trust_remote_code).num_labels == 1
        )
        return float(f"{usual * _GENTLER:.2g}") if is_ranker else usual

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        return self.inputs(examples, rows) | {"labels": torch.from_numpy(examples.targets.gains[rows]).float()}, len(
            rows
        )

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        scores = model(**model_inputs(batch)).logits[:, 0].float()
        return torch.nn.functional.binary_cross_entropy_with_logits(scores, batch["labels"], reduction="sum")

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        return list(self.model(**on_device(self.inputs(examples, rows), self.model.device)).logits[:, 0].tolist())

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        tally: Tally = examples.targets.tally(np.array(outputs))
        return tally | {"first": examples.targets.pairs.iloc[:, 1].to_numpy()[tally["first"]]}

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        results = pd.DataFrame({"prediction": tally["score"], "rank": tally["rank"], "score": tally["ndcg"]})
        return self.beside_texts(examples, examples.frame[self.task.label].tolist(), results)

    def sample_tables(self, examples: Examples, scored: Evaluation, report: Reporter) -> list[dict[str, Any]]:
        tally, (query, passage) = scored.tally, self.task.text
        rows = examples.frame[[query, passage]].set_axis(["query", "match"], axis=1)
        rows = rows.assign(**{"its rank": tally["rank"], "ranked first": tally["first"], "ndcg": tally["ndcg"]})
        matches = rows[self.task.gains(examples.frame) > 0].sort_values(["ndcg", "its rank"])
        return [panel_table("Worst searches", with_row_names(matches.drop_duplicates("query").head(SHOWN_ROWS)))]

    def baseline(self, train: Examples, held: Examples, before: Metrics) -> list[Baseline]:
        name, tally = self.task.headline, held.targets.tally(held.targets.bm25_scores(self.passages))
        return [Baseline.of(self.task.measures, name, tally, "BM25 gives"), Baseline.before(name, before)]

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"prediction": self.run_alone(self.examples(frame, labelled=False), self.infer)})

    def scores(self, query: str, passages: list[str]) -> np.ndarray:
        pairs = pd.DataFrame([(query, passage) for passage in passages], columns=self.task.text)
        return self.predict(pairs)["prediction"].to_numpy()

    def played(self, texts: list[str]) -> tuple[pd.DataFrame, pd.Series, dict[str, Any]]:
        ranking = self.ranking(texts)
        frame = pd.DataFrame([(texts[0], ranking[0][0] if ranking else "")], columns=self.task.text)
        return frame, pd.Series(), {"ranking": ranking}

    def playground(self) -> dict[str, Any]:
        return super().playground() | {"fields": ["a query", "passages to rank, one a line"]}
