"""The head that gives a text one vector."""

import dataclasses
import io
from collections.abc import Sequence
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn import functional
from transformers import AutoModel

from nbtrain.core.errors import InputError
from nbtrain.core.files import write_bytes
from nbtrain.data.findings import Findings
from nbtrain.data.labels import Labels
from nbtrain.data.values import as_texts
from nbtrain.engines.finetune import lexical
from nbtrain.engines.finetune.heads.base import SHOWN_ROWS, Examples
from nbtrain.engines.finetune.heads.search import SearchHead
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.passages import beyond
from nbtrain.engines.finetune.tasks import sentence_files
from nbtrain.engines.finetune.tasks.embed import (
    SCALE,
    Embed,
    Matches,
    distinct_texts,
    hard_negatives,
    search_tally,
    tally_of,
)
from nbtrain.models import loading
from nbtrain.models.tokenizers import load_config
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics, Tally
from nbtrain.training.layout import AS_THEY_COME, Batch, Layout
from nbtrain.training.objective import on_device
from nbtrain.training.progress import WATCHED_ROWS
from nbtrain.training.ranks import map_rows, own_device
from nbtrain.training.reporter import Reporter, panel_table, with_row_names
from nbtrain.training.tokens import Tokens
from nbtrain.training.verdict import Baseline

_EXCLUDED = -1e4
_CUTS = 16
_GENTLER = 0.2
"""Of the usual rate, for a model that searches already. At the whole rate it loses as much as it learns."""
_NEGATIVES, _CEILING = "negatives.npy", 0.95


def pooled(states: torch.Tensor, mask: torch.Tensor, pooling: str | None, normalises: bool = True) -> torch.Tensor:
    """Return one vector for each row, which is padded on the right."""
    states, mask = states.float(), mask.float()
    if pooling == "lasttoken":
        mask = mask - functional.pad(mask[:, 1:], (0, 1))
    vectors = states[:, 0] if pooling == "cls" else (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return functional.normalize(vectors, dim=-1) if normalises else vectors


class EmbedHead(SearchHead):
    """The token rows are the distinct texts. A batch's texts go through the model in a few groups of like length."""

    task: Embed
    auto_class = AutoModel
    evaluation_effort = 1 / 5
    passes = 2
    """Groups in a batch. All ranks must make equally many."""

    def configure(self, config: Any) -> None:
        if getattr(config, "is_encoder_decoder", False):
            raise InputError(
                f"--task embed takes an encoder or a decoder, and a {config.model_type} model is both. Use one such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )

    def watched_rows(self, rows: pd.DataFrame, seed: int) -> pd.DataFrame:
        if self.task.pairing != "labels":
            return super().watched_rows(rows, seed)
        # They must have something to find, so they come from the largest classes.
        classes = Labels.of(rows[self.task.label]).ids(rows[self.task.label])
        return rows.iloc[np.lexsort((classes, -np.bincount(classes)[classes]))[:WATCHED_ROWS]]

    def to_train(self, frame: pd.DataFrame, options: FinetuneOptions, context: Context) -> Examples:
        examples = self._searching(frame, self.passages if options.negatives else [], context)
        if options.negatives:
            # Kept, since a run that resumes may no longer have its starting model.
            if not all(context.ranks.gather((path := context.folder / _NEGATIVES).exists())):
                np.save(saved := io.BytesIO(), self._mined(examples, options, context))
                write_bytes(path, saved.getvalue())
            examples.targets.mined = np.load(path)
        return examples

    def to_evaluate(self, frame: pd.DataFrame, context: Context | None) -> Examples:
        return self._searching(frame, self.passages, context)

    def _searching(self, frame: pd.DataFrame, passages: list[str], context: Context | None) -> Examples:
        matches = Matches.of(frame, self.task, passages and beyond(self.task.passages_in(frame), passages))
        tokens = self.tokens_of(pd.DataFrame({"text": matches.as_read}), context)
        return dataclasses.replace(self.examples(frame, tokens, labelled=False), targets=matches)

    def _mined(self, examples: Examples, options: FinetuneOptions, context: Context) -> np.ndarray:
        """Ask the starting model for the passages that it confuses, or BM25 if that has never learned to search."""
        matches, count, name = examples.targets, options.negatives or 0, str(options.model)
        if options.from_scratch or not self.is_trained_already(options):
            return hard_negatives(lexical.bm25(matches.plain, matches.corpus), matches, count, None)
        miner, trust = EmbedHead(self.task, self.tokenizer), options.trust_remote_code
        use = loading.Use.predicting(own_device(context))
        miner.attach(loading.load_model(AutoModel, name, load_config(name, trust), trust, use).eval())
        with context.preparing(), torch.no_grad():
            batches, work = miner.inference_batches(examples), partial(miner.infer, examples)
            vectors = np.stack(map_rows(batches, work, context, "Mining negatives"))
        return hard_negatives(lambda queries, corpus: vectors[queries] @ vectors[corpus].T, matches, count, _CEILING)

    def is_trained_already(self, options: FinetuneOptions) -> bool:
        return sentence_files.read(str(options.model)) is not None

    def default_lr(self, config: Any, options: FinetuneOptions) -> float:
        usual = super().default_lr(config, options)
        is_searcher = self.task.searches and not options.from_scratch and self.is_trained_already(options)
        return float(f"{usual * _GENTLER:.2g}") if is_searcher else usual

    def take_options(self, train: Examples, options: FinetuneOptions, context: Context, findings: Findings) -> None:
        # A further pass costs a GPU more than the padding that it saves.
        self.passes = 3 if context.device == "cpu" and context.world_size == 1 else 2
        if self.task.prefix or self.task.passage_prefix:
            prompts = dict.fromkeys(repr(self.task.prefix_of(column)) for column in range(len(self.task.text)))
            findings.notes.append(f"The texts are read after {' and '.join(prompts)}.")
        context.record_choices({"pooling": self.task.pooling})
        if (declared := sentence_files.read(str(options.model))) and (lost := declared.unsupported):
            findings.warnings.append(
                f"The {' and the '.join(lost)} of {options.model} is left out, so its vectors change."
            )

    def onnx_outputs(self, output: Any, mask: Any) -> dict[str, torch.Tensor]:
        states = output.last_hidden_state
        return {"sentence_embedding": pooled(states, mask, self.task.pooling), "last_hidden_state": states}

    def played(self, texts: list[str]) -> tuple[pd.DataFrame, pd.Series, dict[str, Any]]:
        frame = pd.DataFrame([texts[:1]], columns=self.task.text[:1])
        return frame, self.predict(frame).iloc[0], {"ranking": self.ranking(texts)}

    def texts(self, frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"text": [prefix + text for prefix, text in distinct_texts(frame, self.task)[2]]})

    def targets(self, frame: pd.DataFrame) -> Matches:
        return Matches.of(frame, self.task)

    def lengths(self, examples: Examples) -> np.ndarray:
        """Labelled rows come in any order, since those of like length are often of one class."""
        lengths = examples.tokens.lengths[examples.targets.texts].max(axis=1)
        return np.full(len(lengths), int(lengths.mean())) if self.task.pairing == "labels" else np.asarray(lengths)

    def training_batch(
        self, examples: Examples, rows: np.ndarray, salt: Sequence[int], layout: Layout, longest: int
    ) -> tuple[Batch, float]:
        matches: Matches = examples.targets
        if matches.classes is not None:
            both = np.concatenate([rows, matches.partners(rows, np.random.default_rng([*salt, rows[0]]))])
            texts, goal = matches.texts[both, 0], _by_class(matches, both)
        else:
            texts = matches.texts[rows].T.ravel()
            if matches.mined is not None:  # One of them a step, so that more of them make an epoch no longer.
                drawn = np.random.default_rng([*salt, rows[0]]).integers(matches.mined.shape[1], size=len(rows))
                texts = np.concatenate([texts, matches.mined[rows, drawn]])
            goal = _by_pair(matches, texts, len(rows)) if matches.scores is None else _by_score(matches.scores[rows])
        order = np.argsort(examples.tokens.lengths[texts], kind="stable")
        batch = {name: torch.from_numpy(values) for name, values in (goal | {"order": np.argsort(order)}).items()}
        most = int(self.task.max_length)
        for number, (start, end) in enumerate(pairwise(_cuts(examples.tokens.lengths[texts[order]], self.passes))):
            inputs = layout.arrange(self.inputs(examples, texts[order[start:end]]), self.tokenizer.pad_token_id, most)
            batch |= {f"{number}/{name}": values for name, values in inputs.items()}
        return batch, len(rows)

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        return self.training_batch(examples, rows, salt, AS_THEY_COME, 0)

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        groups = [
            {name[2:]: values for name, values in batch.items() if name.startswith(f"{number}/")}
            for number in range(self.passes)
        ]
        vectors = torch.cat([self._vectors(model, inputs) for inputs in groups if inputs])[batch["order"]]
        with torch.autocast(vectors.device.type, enabled=False):  # bf16 has too few digits for cosines near 1.
            if "is_below" in batch:  # CoSENT: each pair should be more alike than every pair with a lower score.
                logits = SCALE * (vectors[: len(vectors) // 2] * vectors[len(vectors) // 2 :]).sum(1)
                gaps = (logits[:, None] - logits).masked_fill(~batch["is_below"], _EXCLUDED)
                return functional.softplus(gaps.flatten().logsumexp(0)) * len(logits)
            queries, candidates = batch["positives"].shape
            logits = SCALE * vectors[:queries] @ vectors[-candidates:].T
            # Cross-entropy of each positive against the negatives alone.
            rivals = logits.masked_fill(~batch["negatives"], _EXCLUDED).logsumexp(1, keepdim=True)
            return (functional.softplus(rivals - logits) * batch["positives"]).sum()

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        return list(self._vectors(self.model, on_device(self.inputs(examples, rows), self.model.device)).cpu().numpy())

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        tally = tally_of(np.stack(outputs), examples.targets)
        if "nearest" not in tally:
            return tally
        texts = np.array(examples.targets.plain, dtype=object)
        if examples.targets.classes is None:
            return tally | {"nearest_text": texts[tally["nearest"]]}
        if np.isnan(tally["ndcg"]).all():
            raise InputError("No two evaluation rows share a label, so there is nothing to find. Give more of them.")
        return tally | {"nearest_text": texts[examples.targets.texts[tally["nearest"], 0]]}

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        """Where `predict` has a vector, this has what the vector finds, in the terms of the truth."""
        frame, task = examples.frame, self.task
        if task.pairing == "scored":
            return self.beside_texts(examples, tally["truth"], pd.DataFrame({"prediction": tally["similarity"]}))
        truth, nearest = frame[task.label or task.text[1]].tolist(), tally["nearest_text"].tolist()
        found = {"prediction": nearest, "score": tally["ndcg"]}
        if task.pairing == "labels":
            found |= {"prediction": [truth[row] for row in tally["nearest"]], "nearest": nearest}
        return self.beside_texts(examples, truth, pd.DataFrame(found))

    def sample_tables(self, examples: Examples, scored: Evaluation, report: Reporter) -> list[dict[str, Any]]:
        assert scored.predictions is not None
        worst = scored.predictions.iloc[np.argsort(-scored.tally["loss"], kind="stable")[:SHOWN_ROWS]]
        if self.task.pairing == "scored":
            return [panel_table("Pairs furthest from their scores", with_row_names(worst))]
        worst = worst.drop(columns=self.task.text[1:], errors="ignore").astype({"truth": str, "prediction": str})
        return [panel_table("Worst searches", with_row_names(worst.rename(columns={"score": "ndcg"})))]

    def baseline(self, train: Examples, held: Examples, before: Metrics) -> list[Baseline]:
        matches: Matches = held.targets
        name, texts = self.task.headline, matches.plain
        if matches.scores is None:
            tally, words = search_tally(lexical.bm25(texts, matches.corpus), matches), "BM25 gives"
        else:
            tally, words = tally_of(lexical.spelling_vectors(texts), matches), "TF-IDF gives"
        return [Baseline.of(self.task.measures, name, tally, words), Baseline.before(name, before)]

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the vector of the first text and, where there is a second, how alike they are."""
        examples = self.examples(frame, labelled=False)
        vectors = np.stack(self.run_alone(examples, self.infer))[distinct_texts(frame, self.task)[0]]
        similarity = {"score": (vectors[:, 0] * vectors[:, 1]).sum(1, dtype=float)} if vectors.shape[1] > 1 else {}
        return pd.DataFrame({"prediction": list(vectors[:, 0])} | similarity)

    def embed(self, frame: pd.DataFrame, *, passages: bool = False) -> np.ndarray:
        texts = [self.task.prefix_of(passages) + text for text in as_texts(frame[self.task.text[0]])]
        examples = self.examples(frame, Tokens.of(self.encode(pd.DataFrame({"text": texts}))), labelled=False)
        return np.stack(self.run_alone(examples, self.infer))

    def scores(self, query: str, passages: list[str]) -> np.ndarray:
        asked, searched = (pd.DataFrame({self.task.text[0]: texts}) for texts in ([query], passages))
        vectors = np.concatenate([self.embed(asked), self.embed(searched, passages=True)])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.asarray(vectors[1:] @ vectors[0])

    def map_colours(self, examples: Examples) -> dict[str, Any]:
        matches: Matches = examples.targets
        if matches.classes is not None:
            names = pd.Series(examples.frame[self.task.label].to_numpy()).groupby(matches.classes).first()
            return {"classes": list(map(str, names)), "values": matches.classes}
        if matches.scores is not None:
            return {"classes": None, "values": matches.scores}
        return {"classes": self.task.text[:1], "values": np.zeros(len(matches.texts), dtype=int)}

    def vectors(self, examples: Examples, outputs: list[Any]) -> list[np.ndarray]:
        return [outputs[text] for text in examples.targets.texts[:, 0]]

    def save_extras(self, folder: Path) -> None:
        sentence_files.write(folder, self.task, self.model.config.hidden_size)

    def _vectors(self, model: Any, inputs: Batch) -> torch.Tensor:
        task = self.task
        return pooled(model(**inputs).last_hidden_state, inputs["attention_mask"], task.pooling, task.normalises)


def _by_class(matches: Matches, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Every text of the batch looks for all the others of its class. A row's two texts weigh 1 together."""
    assert matches.classes is not None
    classes, texts = matches.classes[rows], matches.texts[rows, 0]
    same = (classes[:, None] == classes) & (rows[:, None] != rows)
    positives = same / same.sum(axis=1, keepdims=True).clip(1) / 2
    return {"positives": positives.astype(np.float32), "negatives": ~matches.are_linked(texts, texts)}


def _by_pair(matches: Matches, texts: np.ndarray, rows: int) -> dict[str, np.ndarray]:
    """Each query looks for its own positive, among whatever the data does not link to it or to that positive."""
    queries, candidates = texts[:rows], texts[rows:]
    positives = np.eye(rows, len(candidates), dtype=np.float32)
    negatives = ~matches.are_linked(queries, candidates) & (candidates[:rows, None] != candidates)
    # A row's own negative is one because the data says so.
    is_own = (np.arange(len(candidates)) % rows == np.arange(rows)[:, None]) & (candidates[:rows, None] != candidates)
    return {"positives": positives, "negatives": negatives | is_own}


def _by_score(scores: np.ndarray) -> dict[str, np.ndarray]:
    return {"is_below": scores[:, None] < scores}


def _cuts(lengths: np.ndarray, groups: int) -> tuple[int, ...]:
    """Return where to cut rising lengths so that the groups need the least padding."""
    places = np.unique(np.linspace(1, len(lengths) - 1, _CUTS).astype(int)).tolist()
    choices = ((0, *inner, len(lengths)) for inner in combinations(places, min(groups - 1, len(places))))
    sizes = lengths.tolist()
    return min(choices, key=lambda cuts: sum((end - start) * sizes[end - 1] for start, end in pairwise(cuts)))
