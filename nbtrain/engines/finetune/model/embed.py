from collections.abc import Sequence
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn import functional
from transformers import AutoModel

from nbtrain.core.errors import InputError
from nbtrain.data.values import as_texts
from nbtrain.engines.finetune import retrieval
from nbtrain.engines.finetune.data import sentence_files
from nbtrain.engines.finetune.data.pairs import Matches, distinct_texts
from nbtrain.engines.finetune.model.task import SHOWN_ROWS, Examples, Task, with_row_names
from nbtrain.engines.finetune.scores import Scored, Tally, metrics_of
from nbtrain.training.layout import AS_THEY_COME, Batch, Layout
from nbtrain.training.objective import on_device
from nbtrain.training.reporter import Reporter, panel_table
from nbtrain.training.tokens import Tokens

_EXCLUDED = -1e4
_CUTS = 16


def pooled(states: torch.Tensor, mask: torch.Tensor, pooling: str | None, normalises: bool = True) -> torch.Tensor:
    """Return one vector for each row, which is padded on the right."""
    states, mask = states.float(), mask.float()
    if pooling == "lasttoken":
        mask = mask - functional.pad(mask[:, 1:], (0, 1))
    vectors = states[:, 0] if pooling == "cls" else (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return functional.normalize(vectors, dim=-1) if normalises else vectors


class Embed(Task):
    """The token rows are the distinct texts. A batch's texts go through the model in a few groups of like length."""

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

    def texts(self, frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"text": distinct_texts(frame, self.spec, as_read=True)[1]})

    def targets(self, frame: pd.DataFrame) -> Matches:
        return Matches.of(frame, self.spec)

    def lengths(self, examples: Examples) -> np.ndarray:
        """Labelled rows come in any order, since those of like length are often of one class."""
        lengths = examples.tokens.lengths[examples.targets.texts].max(axis=1)
        return np.full(len(lengths), int(lengths.mean())) if self.spec.pairing == "labels" else np.asarray(lengths)

    def training_batch(
        self, examples: Examples, rows: np.ndarray, salt: Sequence[int], layout: Layout, longest: int
    ) -> tuple[Batch, float]:
        matches: Matches = examples.targets
        if matches.classes is not None:
            both = np.concatenate([rows, matches.partners(rows, np.random.default_rng([*salt, rows[0]]))])
            texts, goal = matches.texts[both, 0], _by_class(matches, both)
        else:
            texts = matches.texts[rows].T.ravel()
            goal = _by_pair(matches, texts, len(rows)) if matches.scores is None else _by_score(matches.scores[rows])
        order = np.argsort(examples.tokens.lengths[texts], kind="stable")
        batch = {name: torch.from_numpy(values) for name, values in (goal | {"order": np.argsort(order)}).items()}
        most = int(self.spec.max_length)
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
                logits = retrieval.SCALE * (vectors[: len(vectors) // 2] * vectors[len(vectors) // 2 :]).sum(1)
                gaps = (logits[:, None] - logits).masked_fill(~batch["is_below"], _EXCLUDED)
                return functional.softplus(gaps.flatten().logsumexp(0)) * len(logits)
            queries, candidates = batch["positives"].shape
            logits = retrieval.SCALE * vectors[:queries] @ vectors[-candidates:].T
            # Cross-entropy of each positive against the negatives alone.
            rivals = logits.masked_fill(~batch["negatives"], _EXCLUDED).logsumexp(1, keepdim=True)
            return (functional.softplus(rivals - logits) * batch["positives"]).sum()

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        return list(self._vectors(self.model, on_device(self.inputs(examples, rows), self.model.device)).cpu().numpy())

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        tally = retrieval.tally_of(np.stack(outputs), examples.targets)
        if "nearest" not in tally:
            return tally
        texts = np.array(distinct_texts(examples.frame, self.spec)[1], dtype=object)
        if examples.targets.classes is None:
            return tally | {"nearest_text": texts[tally["nearest"]]}
        if np.isnan(tally["ndcg"]).all():
            raise InputError("No two evaluation rows share a label, so there is nothing to find. Give more of them.")
        return tally | {"nearest_text": texts[examples.targets.texts[tally["nearest"], 0]]}

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        """Where `predict` has a vector, this has what the vector finds, in the terms of the truth."""
        frame, spec = examples.frame, self.spec
        if spec.pairing == "scored":
            return self.beside_texts(examples, tally["truth"], pd.DataFrame({"prediction": tally["similarity"]}))
        truth, nearest = frame[spec.label or spec.text[1]].tolist(), tally["nearest_text"].tolist()
        found = {"prediction": nearest, "score": tally["ndcg"]}
        if spec.pairing == "labels":
            found |= {"prediction": [truth[row] for row in tally["nearest"]], "nearest": nearest}
        return self.beside_texts(examples, truth, pd.DataFrame(found))

    def sample_tables(self, examples: Examples, scored: Scored, report: Reporter) -> list[dict[str, Any]]:
        assert scored.predictions is not None
        worst = scored.predictions.iloc[np.argsort(-scored.tally["loss"], kind="stable")[:SHOWN_ROWS]]
        if self.spec.pairing == "scored":
            return [panel_table("Pairs furthest from their scores", with_row_names(worst))]
        worst = worst.drop(columns=self.spec.text[1:], errors="ignore").astype({"truth": str, "prediction": str})
        return [panel_table("Worst searches", with_row_names(worst.rename(columns={"score": "ndcg"})))]

    def baseline(self, train: Examples, held: Examples, before: dict[str, Any]) -> dict[str, tuple[float, str]]:
        from sklearn.feature_extraction.text import TfidfVectorizer

        # Pieces of words, which serve every script.
        words = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True)
        vectors = words.fit_transform([text[:2000] for text in distinct_texts(held.frame, self.spec)[1]])
        name, plain = self.headline, metrics_of(self.spec, retrieval.tally_of(vectors, held.targets))
        return {
            f"baseline_{name}": (plain[name], "TF-IDF gives"),
            f"{name}_before": (before[name], "before training it was"),
        }

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The vector of the first text and, where there is a second, how alike they are."""
        examples = self.examples(frame, labelled=False)
        vectors = np.stack(self.run_alone(examples, self.infer))[distinct_texts(frame, self.spec)[0]]
        similarity = {"score": (vectors[:, 0] * vectors[:, 1]).sum(1, dtype=float)} if vectors.shape[1] > 1 else {}
        return pd.DataFrame({"prediction": list(vectors[:, 0])} | similarity)

    def embed(self, frame: pd.DataFrame, *, passages: bool = False) -> np.ndarray:
        texts = [self.spec.prefix_of(passages) + text for text in as_texts(frame[self.spec.text[0]])]
        examples = self.examples(frame, Tokens.of(self.encode(pd.DataFrame({"text": texts}))), labelled=False)
        return np.stack(self.run_alone(examples, self.infer))

    def ranking(self, text: str, others: list[str]) -> list[tuple[str, float]]:
        """Return the others by their cosine to the text."""
        query, passages = (pd.DataFrame({self.spec.text[0]: texts}) for texts in ([text], others))
        vectors = np.concatenate([self.embed(query), *([self.embed(passages, passages=True)] if others else [])])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return sorted(zip(others, (vectors[1:] @ vectors[0]).tolist(), strict=True), key=lambda pair: -pair[1])

    def map_colours(self, examples: Examples) -> dict[str, Any]:
        matches: Matches = examples.targets
        if matches.classes is not None:
            names = pd.Series(examples.frame[self.spec.label].to_numpy()).groupby(matches.classes).first()
            return {"classes": list(map(str, names)), "values": matches.classes}
        if matches.scores is not None:
            return {"classes": None, "values": matches.scores}
        return {"classes": self.spec.text[:1], "values": np.zeros(len(matches.texts), dtype=int)}

    def vectors(self, examples: Examples, outputs: list[Any]) -> list[np.ndarray]:
        return [outputs[text] for text in examples.targets.texts[:, 0]]

    def save_extras(self, folder: Path) -> None:
        sentence_files.write(folder, self.spec, self.model.config.hidden_size)

    def _vectors(self, model: Any, inputs: Batch) -> torch.Tensor:
        spec = self.spec
        return pooled(model(**inputs).last_hidden_state, inputs["attention_mask"], spec.pooling, spec.normalises)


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
    is_own = np.eye(rows, len(candidates), rows, dtype=bool) & (candidates[:rows, None] != candidates)
    return {"positives": positives, "negatives": negatives | is_own}


def _by_score(scores: np.ndarray) -> dict[str, np.ndarray]:
    return {"is_below": scores[:, None] < scores}


def _cuts(lengths: np.ndarray, groups: int) -> tuple[int, ...]:
    """Where to cut rising lengths so that the groups need the least padding."""
    places = np.unique(np.linspace(1, len(lengths) - 1, _CUTS).astype(int)).tolist()
    choices = ((0, *inner, len(lengths)) for inner in combinations(places, min(groups - 1, len(places))))
    sizes = lengths.tolist()
    return min(choices, key=lambda cuts: sum((end - start) * sizes[end - 1] for start, end in pairwise(cuts)))
