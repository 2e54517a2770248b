"""The head that tags each word."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForTokenClassification

from nbtrain.engines.finetune.heads.base import SHOWN_ROWS, Examples, Head
from nbtrain.engines.finetune.tasks.base import has_head
from nbtrain.engines.finetune.tasks.ner import (
    OUTSIDE,
    Ner,
    as_words,
    entities,
    entity_counts,
    entity_scores,
    split_words,
)
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics, Tally
from nbtrain.training.layout import IGNORED, Batch, model_inputs
from nbtrain.training.linear_head import fit_linear_head
from nbtrain.training.objective import on_device
from nbtrain.training.reporter import Reporter, panel_table, with_row_names
from nbtrain.training.tokens import batches_by_tokens, padded
from nbtrain.training.verdict import Baseline

_PROBED_TOKENS = 20_000


class NerHead(Head):
    """A word's tag is learned and read at its first token."""

    task: Ner
    auto_class = AutoModelForTokenClassification

    def targets(self, frame: pd.DataFrame) -> list[list[str]]:
        return [as_words(value) for value in frame[self.task.label]]

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        labels = padded(
            [self._tag_ids(examples.targets[row])[examples.tokens.row(row, "begins_word")] for row in rows], IGNORED
        )
        return self.inputs(examples, rows) | {"labels": torch.from_numpy(labels)}, float((labels != IGNORED).sum())

    def _tag_ids(self, tags: list[str]) -> np.ndarray:
        """Return the tags' ids with one more at the end, which is where the tokens that begin no word (-1) look."""
        return np.array([*(self.model.config.label2id.get(tag, IGNORED) for tag in tags), IGNORED])

    def fit_output_layer(self, train: Examples, context: Context) -> bool:
        name, layer = self.output_layer(self.model)
        is_kept = name not in self.model.new_modules and has_head(self.model.config, self.task.architecture)
        if is_kept or layer.bias is None:
            return False
        context.report.progress("Fitting a linear head")
        order = np.random.default_rng(0).permutation(len(train.frame))
        order = order[: np.searchsorted(np.cumsum(train.tokens.lengths[order]), _PROBED_TOKENS) + 1]
        features, labels = [], []
        with context.preparing():
            for rows in batches_by_tokens(train.tokens.lengths[order], _PROBED_TOKENS // 10):
                batch = on_device(self.batch(train, order[rows], ())[0], self.model.device)
                with torch.no_grad():
                    states = self.model.eval().base_model(**model_inputs(batch))[0]
                features.append(states[batch["labels"] != IGNORED])
                labels.append(batch["labels"][batch["labels"] != IGNORED])
            truth = torch.cat(labels)
            fit_linear_head(
                layer, torch.cat(features), lambda logits, own: cross_entropy(logits, truth[own], reduction="none")
            )
        return True

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        logits = model(**model_inputs(batch)).logits.float().flatten(0, 1)
        return cross_entropy(logits, batch["labels"].flatten(), reduction="sum", label_smoothing=self.label_smoothing)

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        """Return, for each row, the positions of the words that the model saw and their tags' probabilities."""
        inputs = on_device(self.inputs(examples, rows), self.model.device)
        probabilities = self.model(**inputs).logits.float().softmax(-1).cpu().numpy()
        begins = [examples.tokens.row(row, "begins_word") for row in rows]
        return [
            (words[words >= 0], row[: len(words)][words >= 0]) for words, row in zip(begins, probabilities, strict=True)
        ]

    def _tags(self, length: int, output: Any) -> tuple[list[str], np.ndarray]:
        tags, scores = [OUTSIDE] * length, np.ones(length)
        for word, probabilities in zip(*output, strict=True):
            tags[word], scores[word] = self.task.classes[probabilities.argmax()], probabilities.max()
        return tags, scores

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        tagged, counts = [], []
        for truth, (words, probabilities) in zip(examples.targets, outputs, strict=True):
            tagged.append(self._tags(len(truth), (words, probabilities)))
            true, found, ids = set(entities(truth)), set(entities(tagged[-1][0])), self._tag_ids(truth)[words]
            losses = -np.log(probabilities[ids != IGNORED, ids[ids != IGNORED]].clip(1e-30))
            counts.append([len(true), len(found), len(true & found), losses.sum(), len(losses)])
        numbers = dict(zip(("true", "found", "right", "loss", "tokens"), np.array(counts, dtype=float).T, strict=True))
        return numbers | {"tagged": np.fromiter(tagged, object)}

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        sentences = [split_words(as_words(value)) for value in examples.frame[self.task.text[0]]]
        results = {
            "prediction": [
                _spans(*sentence, *found) for sentence, found in zip(sentences, tally["tagged"], strict=True)
            ],
            "score": [float(scores.min()) for _, scores in tally["tagged"]],
        }
        truths = [_spans(*sentence, truth) for sentence, truth in zip(sentences, examples.targets, strict=True)]
        return self.beside_texts(examples, truths, pd.DataFrame(results))

    def sample_tables(self, examples: Examples, scored: Evaluation, report: Reporter) -> list[dict[str, Any]]:
        truth, predicted = examples.targets, [tags for tags, _ in scored.tally["tagged"]]
        counts = entity_counts(truth, predicted)
        by_kind = [
            {"kind": kind, "entities": count, **entity_scores(counts, kind)}
            for kind, count in counts["true"].most_common(30)
        ]
        errors = np.array([len(set(entities(a)) ^ set(entities(b))) for a, b in zip(truth, predicted, strict=True)])
        worst = np.argsort(-errors, kind="stable")[: min(SHOWN_ROWS, int((errors > 0).sum()))]
        words = examples.frame[self.task.text[0]].iloc[worst]
        shown = {
            name: [_marked(as_words(row), tags[number]) for row, number in zip(words, worst, strict=True)]
            for name, tags in (("truth", truth), ("prediction", predicted))
        }
        return [
            panel_table("Scores by kind", pd.DataFrame(by_kind)),
            panel_table("Sentences with the most errors", with_row_names(pd.DataFrame(shown, index=words.index))),
        ]

    def baseline(self, train: Examples, held: Examples, before: Metrics) -> list[Baseline]:
        seen: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for row, tags in zip(train.frame[self.task.text[0]], train.targets, strict=True):
            for word, tag in zip(as_words(row), tags, strict=True):
                seen[word][tag] += 1
        usual = {word: tags.most_common(1)[0][0] for word, tags in seen.items()}
        guesses = [[usual.get(word, OUTSIDE) for word in as_words(row)] for row in held.frame[self.task.text[0]]]
        sides = [(set(entities(truth)), set(entities(tags))) for truth, tags in zip(held.targets, guesses, strict=True)]
        counts = np.array([[len(true), len(found), len(true & found)] for true, found in sides], dtype=float)
        tally = dict(zip(("true", "found", "right"), counts.T, strict=True))
        return [Baseline.of(self.task.measures, "f1", tally, "giving each word its commonest tag in training gives")]

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        pieces: list[list[Any]] = []
        done = 0
        for span in result["prediction"]:
            pieces += [[texts[0][done : span["start"]], None], [span["text"], span["label"]]]
            done = span["end"]
        return {"pieces": [*pieces, [texts[0][done:], None]]}

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A text too long for the model is read in several windows."""
        sentences = [split_words(value) for value in frame[self.task.text[0]]]
        tags: list[list[str]] = [[] for _ in sentences]
        scores: list[list[float]] = [[] for _ in sentences]
        while unfinished := [row for row, (_, spans) in enumerate(sentences) if len(tags[row]) < len(spans)]:
            windows = [
                [
                    sentences[row][0][start:end]
                    for start, end in sentences[row][1][len(tags[row]) :][: self.task.max_length]
                ]
                for row in unfinished
            ]
            outputs = self.run_alone(
                self.examples(pd.DataFrame({self.task.text[0]: windows}), labelled=False), self.infer
            )
            for row, window, output in zip(unfinished, windows, outputs, strict=True):
                new_tags, new_scores = self._tags(output[0].max() + 1 if len(output[0]) else len(window), output)
                tags[row] += new_tags
                scores[row] += new_scores.tolist()
        return pd.DataFrame(
            {"prediction": [_spans(*sentences[row], tags[row], scores[row]) for row in range(len(frame))]}
        )


def _spans(text: str, words: list[tuple[int, int]], tags: list[str], scores: Any = None) -> list[dict[str, Any]]:
    found = []
    for entity in entities(tags):
        start, end = words[entity.start][0], words[entity.end - 1][1]
        confidence = {} if scores is None else {"score": float(np.mean(scores[entity.start : entity.end]))}
        found.append({"text": text[start:end], "label": entity.kind, "start": start, "end": end, **confidence})
    return found


def _marked(words: list[str], tags: list[str]) -> list[list[Any]]:
    pieces: list[list[Any]] = []
    done = 0
    for entity in entities(tags):
        pieces += [
            [" ".join(["", *words[done : entity.start], ""]), None],
            [" ".join(words[entity.start : entity.end]), entity.kind],
        ]
        done = entity.end
    return [*pieces, [" " + " ".join(words[done:]), None]]
