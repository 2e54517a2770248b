"""The head that finds the span that answers a question."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForQuestionAnswering

from nbtrain.data.languages import has_no_spaces
from nbtrain.data.values import as_texts
from nbtrain.engines.finetune.heads.base import SHOWN_ROWS, Examples, Head
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.tasks.qa import Answer, Questions, answer_tokens, answers_of
from nbtrain.engines.finetune.tasks.text_scores import squad_scores
from nbtrain.training.evaluation import Evaluation, Metrics, Tally
from nbtrain.training.layout import Batch, model_inputs
from nbtrain.training.objective import on_device
from nbtrain.training.reporter import Reporter, panel_table, with_row_names
from nbtrain.training.verdict import Baseline, strongest

_KEPT_SPANS, _SHOWN_AROUND = 20, 120
_SENTENCE = re.compile(r"[^.!?。\n]+")


class _Span(NamedTuple):
    logit: float
    probability: float
    start: int
    end: int
    """Characters of the context. Both are -1 for no answer."""


class QuestionsHead(Head):
    """The token rows are windows of the contexts. One that lacks the answer learns to point at its [CLS]."""

    task: Questions
    auto_class = AutoModelForQuestionAnswering

    def configure(self, config: Any) -> None:
        config.num_labels = 2

    def start(self, model: Any, train: Examples, options: FinetuneOptions) -> None:
        spans = [
            self._answer_tokens(train, window)
            for window in range(0, len(train.tokens.lengths), 1 + len(train.frame) // 5000)
        ]
        lengths = [last - first + 1 for first, last in filter(None, spans)]
        longest = int(np.quantile(lengths, 0.99)) if lengths else 0
        self.task = dataclasses.replace(self.task, longest_answer=max(self.task.longest_answer, longest))

    def targets(self, frame: pd.DataFrame) -> list[list[Answer]]:
        return answers_of(frame, self.task)

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        first, last = torch.tensor([self._positions(examples, window) for window in rows]).T.contiguous()
        return self.inputs(examples, rows) | {"first": first, "last": last}, len(rows)

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        starts, ends = self._logits(model, batch)
        cross_entropy = torch.nn.functional.cross_entropy
        return (
            cross_entropy(starts, batch["first"], reduction="sum") + cross_entropy(ends, batch["last"], reduction="sum")
        ) / 2

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        """Return each window's loss, its span for no answer, and its best spans."""
        both = self._logits(self.model, on_device(self.inputs(examples, rows), self.model.device))
        outputs = []
        for window, logits in zip(rows, torch.stack(both, 1).cpu().double(), strict=True):
            begins, finishes = (examples.tokens.row(window, name) for name in ("starts", "ends"))
            starts, ends = logits[:, : len(begins)].numpy()
            normaliser, null = float(logits.logsumexp(1).sum()), self._null(examples, window)
            inside = np.flatnonzero(finishes > begins)
            lengths = inside - inside[:, None]
            sums = np.where(
                (lengths >= 0) & (lengths < self.task.longest_answer), starts[inside, None] + ends[inside], -np.inf
            ).ravel()
            best = np.argpartition(-sums, min(_KEPT_SPANS, len(sums) - 1))[:_KEPT_SPANS].tolist() if len(sums) else []
            found = [(starts[null] + ends[null], -1, -1)] + [
                (sums[flat], begins[inside[flat // len(inside)]], finishes[inside[flat % len(inside)]])
                for flat in best
                if sums[flat] > -np.inf
            ]
            spans = [_Span(logit, np.exp(logit - normaliser), int(start), int(end)) for logit, start, end in found]
            first, last = (null, null) if examples.targets is None else self._positions(examples, window)
            outputs.append(((normaliser - starts[first] - ends[last]) / 2, spans[0], spans[1:]))
        return outputs

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        owners, best = examples.owners, [spans[0] for spans in self._ranked(examples, outputs)]
        tally = self._tally_of_spans(best)
        answers = [context[span.start : span.end] for context, span in zip(self._contexts(examples), best, strict=True)]
        return (
            tally
            | self._scores(answers, examples)
            | {
                "answerable": np.array([bool(found) for found in examples.targets]),
                "loss": np.bincount(owners, [loss for loss, *_ in outputs]),
                "windows": np.bincount(owners),
            }
        )

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        truth = [list(dict.fromkeys(answer.text for answer in found)) for found in examples.targets]
        results = self._results(examples, tally).assign(f1=tally["f1"], exact_match=tally["exact_match"])
        return self.beside_texts(examples, truth, results)

    def sample_tables(self, examples: Examples, scored: Evaluation, report: Reporter) -> list[dict[str, Any]]:
        assert scored.predictions is not None
        rows = np.lexsort((-scored.tally["score"], scored.tally["f1"]))[:SHOWN_ROWS]
        worst, contexts = scored.predictions.iloc[rows], self._contexts(examples)
        shown = {
            "question": as_texts(examples.frame[self.task.text[0]].iloc[rows]),
            "truth": [" | ".join(texts) or "(no answer)" for texts in worst["truth"]],
            "prediction": [
                _marked(contexts[row], scored.tally["start"][row], scored.tally["end"][row], _SHOWN_AROUND)
                for row in rows
            ],
            "f1": worst["f1"].to_numpy(),
        }
        return [panel_table("Worst answers, surest first", with_row_names(pd.DataFrame(shown, index=worst.index)))]

    def baseline(self, train: Examples, held: Examples, before: Metrics) -> list[Baseline]:
        def nearest(question: str, context: str) -> str:
            asked = set(re.findall(r"\w+", question.lower()))
            sentences = (re.findall(r"\w+", text.lower()) for text in _SENTENCE.findall(context))
            words = max(sentences, key=lambda words: len(asked & set(words)), default=[])
            return " ".join(word for word in words if word not in asked)

        guesses = list(map(nearest, as_texts(held.frame[self.task.text[0]]), self._contexts(held)))
        simple = {"the sentence nearest to the question gives": guesses, "never answering gives": [""] * len(guesses)}
        scored = [
            Baseline.of(self.task.measures, "f1", self._scores(texts, held), words) for words, texts in simple.items()
        ]
        return [strongest(scored), Baseline.before("f1", before)]

    def predict(self, frame: pd.DataFrame, threshold: float | None = None, top_k: int | None = None) -> pd.DataFrame:
        examples = self.examples(frame, labelled=False)
        ranked = self._ranked(examples, self.run_alone(examples, self.infer))
        results = self._results(examples, self._tally_of_spans([spans[0] for spans in ranked]))
        if threshold is not None:
            is_sure = results["confidence"] >= threshold
            results[["start", "end"]] = results[["start", "end"]].where(is_sure, axis=0)
            results["prediction"] = results["prediction"].astype(object).where(is_sure, None)
        if top_k is not None:
            best = [(context, spans[:top_k]) for context, spans in zip(self._contexts(examples), ranked, strict=True)]
            results["top_answers"] = pd.Series([[text[one.start : one.end] for one in spans] for text, spans in best])
            results["top_scores"] = pd.Series([[float(span.probability) for span in spans] for _, spans in best])
        return results

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        sure = f", {'confidence' if self.task.calibration else 'score'} {result['confidence']:.0%}"
        if not result["prediction"]:
            return {"headline": f"No answer{sure}"}
        pieces = _marked(texts[1], result["start"], result["end"], len(texts[1]))
        return {"headline": result["prediction"] + sure, "pieces": pieces}

    def _logits(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Padding is no candidate, or the loss would depend on a window's neighbours."""
        output, is_padding = model(**model_inputs(batch)), batch["attention_mask"] == 0
        starts, ends = (side.float().masked_fill(is_padding, -1e4) for side in (output.start_logits, output.end_logits))
        return starts, ends

    def _null(self, examples: Examples, window: int) -> int:
        return int(np.argmax(examples.tokens.row(window) == self.tokenizer.cls_token_id))

    def _answer_tokens(self, examples: Examples, window: int) -> tuple[int, int] | None:
        offsets = (examples.tokens.row(window, name) for name in ("starts", "ends"))
        return answer_tokens(examples.targets[examples.owners[window]], *offsets)

    def _positions(self, examples: Examples, window: int) -> tuple[int, int]:
        return self._answer_tokens(examples, window) or (self._null(examples, window), self._null(examples, window))

    def _contexts(self, examples: Examples) -> list[str]:
        return as_texts(examples.frame[self.task.text[1]])

    def _ranked(self, examples: Examples, outputs: list[Any]) -> list[list[_Span]]:
        """Return each question's spans, best first. No answer counts for as much as its least sure window says."""
        windows: list[list[Any]] = [[] for _ in range(len(examples.frame))]
        for owner, output in zip(examples.owners, outputs, strict=True):
            windows[owner].append(output)
        ranked = []
        for own, context in zip(windows, self._contexts(examples), strict=True):
            spans = [span for _, _, found in own for span in found]
            spans += [min(null for _, null, _ in own)] if self.task.may_abstain or not spans else []
            distinct: dict[str, _Span] = {}
            for span in sorted(spans, reverse=True):
                text = context[span.start : span.end]  # Some tokenizers count the space before a word.
                distinct.setdefault(text.strip(), span._replace(start=span.start + len(text) - len(text.lstrip())))
            ranked.append(list(distinct.values()))
        return ranked

    def _tally_of_spans(self, spans: list[_Span]) -> Tally:
        _, probabilities, starts, ends = map(np.array, zip(*spans, strict=True))
        return {"score": probabilities, "start": starts, "end": ends}

    def _scores(self, answers: list[str], examples: Examples) -> Tally:
        references = [[answer.text for answer in found] for found in examples.targets]
        by_character = has_no_spaces(self._contexts(examples))
        scores = [squad_scores(*pair, by_character=by_character) for pair in zip(answers, references, strict=True)]
        return dict(zip(("exact_match", "f1"), np.array(scores).T, strict=True))

    def _results(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        """No answer is the empty text, with no start or end."""
        spans = zip(self._contexts(examples), tally["start"], tally["end"], strict=True)
        places = {name: pd.Series(tally[name], dtype="Int64").mask(tally["start"] < 0) for name in ("start", "end")}
        sure = {"score": tally["score"], "confidence": self.task.confidence(tally)}
        return pd.DataFrame({"prediction": [context[start:end] for context, start, end in spans]} | places | sure)


def _marked(context: str, start: int, end: int, around: int) -> list[list[Any]]:
    if start < 0:
        return [["(no answer)", None]]
    before, after = context[max(start - around, 0) : start], context[end : end + around]
    return [
        ["…" * bool(start > around) + before, None],
        [context[start:end], True],
        [after + "…" * bool(end + around < len(context)), None],
    ]
