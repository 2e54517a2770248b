import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSeq2SeqLM, StoppingCriteria, StoppingCriteriaList

from nbtrain.core.errors import InputError
from nbtrain.data.values import as_texts
from nbtrain.engines.finetune.data.references import encode_targets, references_of, sources_of
from nbtrain.engines.finetune.model.task import Examples, Task, with_row_names
from nbtrain.engines.finetune.scores import Scored, Tally
from nbtrain.engines.finetune.text_scores import rouge
from nbtrain.models import seq2seq
from nbtrain.models.attention import most_tokens
from nbtrain.models.generation import checked_settings, seeded
from nbtrain.models.lora import without_wrapper
from nbtrain.training.batching import batches_by_tokens
from nbtrain.training.layout import Batch, Layout
from nbtrain.training.losses import TokenScorer
from nbtrain.training.objective import on_device
from nbtrain.training.reporter import Reporter, panel_table
from nbtrain.training.tokens import Tokens

_BATCH_TOKENS, _BATCH_ROWS, _SHOWN_TEXTS, _ATTENTION_PIECES = 8192, 64, 8, 40
# What a checkpoint was tuned to for its own data, such as 56 tokens at least for news, would fight the user's.
_NOT_INHERITED = ("max_length", "min_length", "length_penalty", "early_stopping", "no_repeat_ngram_size")


@dataclasses.dataclass
class _Targets:
    references: list[list[str]]
    tokens: Tokens
    """Of each row's first reference."""
    cut: int


class Seq2Seq(Task):
    auto_class = AutoModelForSeq2SeqLM
    evaluation_effort = 1.5
    writes = True

    def configure(self, config: Any) -> None:
        if not getattr(config, "is_encoder_decoder", False):
            raise InputError(
                f"A {config.model_type} model has no encoder and decoder, so it cannot do --task seq2seq. Use one such "
                "as google/flan-t5-small, or train a chat model with %rlhf --stages sft."
            )

    def attach(self, model: Any) -> None:
        super().attach(model)
        bare = without_wrapper(model)
        ids = torch.ones((1, 4), dtype=torch.long, device=bare.device)
        self.scorer = TokenScorer(bare, {"input_ids": ids, "attention_mask": ids, "decoder_input_ids": ids})
        if self.spec.num_beams:  # So that plain `generate` on an export writes what `predict` does.
            own = {"num_beams": self.spec.num_beams, "max_new_tokens": self.spec.target_length}
            for name, value in (dict.fromkeys(_NOT_INHERITED) | own).items():
                setattr(bare.generation_config, name, value)
            bare.generation_config._from_model_config = False

    def texts(self, frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"text": sources_of(frame, self.spec)})

    def targets(self, frame: pd.DataFrame) -> _Targets:
        references = references_of(frame[self.spec.label])
        ids, cut = encode_targets(self.tokenizer, self.spec, [texts[0] for texts in references])
        return _Targets(references, Tokens.of({"input_ids": ids}), cut)

    def training_batch(
        self, examples: Examples, rows: np.ndarray, salt: Sequence[int], layout: Layout, longest: int
    ) -> tuple[Batch, float]:
        sources, targets = ([side.row(row) for row in rows] for side in (examples.tokens, examples.targets.tokens))
        return seq2seq.pair_batch(self.model.config, sources, targets, layout, longest), sum(map(len, targets))

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        return self.training_batch(examples, rows, salt, Layout(), 0)

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.scorer.summed_loss(model, _inputs(batch), batch["labels"], self.label_smoothing, batch["places"])

    def inference_batches(self, examples: Examples, beams: int | None = None) -> list[np.ndarray]:
        beams = beams or self.model.generation_config.num_beams or 1
        return batches_by_tokens(examples.tokens.lengths, _BATCH_TOKENS // beams, max(_BATCH_ROWS // beams, 1))

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        """Per row: the reference's summed loss, and the ids that the model writes. The encoder runs once for both."""
        batch = on_device(self.batch(examples, rows, ())[0], self.model.device)
        encoder = without_wrapper(self.model).get_encoder()
        encoded = {"encoder_outputs": encoder(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])}
        losses = -self.scorer.log_probabilities(self.model, _inputs(batch) | encoded, batch["labels"])[0].sum(1)
        if not losses.isfinite().all():
            return [(loss, []) for loss in losses.tolist()]
        return list(zip(losses.tolist(), self._written(examples, rows, self._settings({}) | encoded), strict=True))

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        texts, references = [self._decoded(ids) for _, ids in outputs], examples.targets.references
        same = [text.split() in [own.split() for own in right] for text, right in zip(texts, references, strict=True)]
        return rouge(texts, references) | {
            "text": np.array(texts, dtype=object),
            "exact_match": np.array(same, dtype=float),
            "loss": np.array([loss for loss, _ in outputs]),
            "tokens": examples.targets.tokens.lengths,
        }

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        results = pd.DataFrame({"prediction": tally["text"].tolist(), "score": tally["rouge_l"]})
        return self.beside_texts(examples, examples.frame[self.spec.label].tolist(), results)

    def sample_tables(self, examples: Examples, scored: Scored, report: Reporter) -> list[dict[str, Any]]:
        assert scored.predictions is not None
        rows = np.unique(np.linspace(0, len(examples.frame) - 1, _SHOWN_TEXTS).astype(int))
        shown = scored.predictions.iloc[rows].assign(truth=[examples.targets.references[row][0] for row in rows])
        return [panel_table("The same rows at each step", with_row_names(shown.rename(columns={"score": "rouge_l"})))]

    def attention(self, examples: Examples, outputs: list[Any]) -> list[Any]:
        rows = np.argsort(examples.tokens.lengths, kind="stable")[:2]
        return [self._attention(examples.tokens.row(row).tolist(), outputs[row][1]) for row in rows if outputs[row][1]]

    def baseline(self, train: Examples, held: Examples, before: dict[str, Any]) -> dict[str, tuple[float, str]]:
        usual = int(np.median([len(texts[0]) for texts in train.targets.references]))
        openings = [text[:usual] for text in as_texts(held.frame[self.spec.text[-1]])]
        copied = float(rouge(openings, held.targets.references)["rouge_l"].mean())
        return {
            "baseline_rouge_l": (copied, "copying the start of each text gives"),
            "rouge_l_before": (before["rouge_l"], "before training it was"),
        }

    def predict(self, frame: pd.DataFrame, **decoding: Any) -> pd.DataFrame:
        texts = self.write(frame, decoding)
        return pd.DataFrame({"prediction": [several if len(several) > 1 else several[0] for several in texts]})

    def write(self, frame: pd.DataFrame, decoding: Mapping[str, Any]) -> list[list[str]]:
        """For each row, the text of each returned sequence."""
        examples, settings = self.examples(frame, labelled=False), self._settings(decoding)
        seed = settings.pop("seed", None)
        texts: dict[int, list[str]] = {}
        batches = self.inference_batches(
            examples, max(settings.get(name, 0) for name in ("num_beams", "num_return_sequences"))
        )
        # A seeded sample must not depend on its neighbours.
        for rows in batches if seed is None else np.arange(len(frame))[:, None]:
            with seeded(seed, self.model.device):
                written = [self._decoded(ids) for ids in self._written(examples, rows, settings)]
            each = len(written) // len(rows)
            texts |= {row: written[number * each : (number + 1) * each] for number, row in enumerate(rows.tolist())}
        return [texts[row] for row in range(len(frame))]

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        return {"pieces": [[result["prediction"], None]]}

    def attention_of(self, frame: pd.DataFrame, result: pd.Series, most: int) -> Any:
        target = encode_targets(self.tokenizer, self.spec, [result["prediction"]])[0][0]
        return self._attention(self.examples(frame, labelled=False).tokens.row(0).tolist(), target)

    def _settings(self, decoding: Mapping[str, Any]) -> dict[str, Any]:
        config = self.model.generation_config
        length = {"max_new_tokens": config.max_new_tokens or self.spec.target_length, "max_length": None}
        if decoding.get("max_length"):
            return checked_settings(decoding) | {"max_new_tokens": None}
        return length | checked_settings(
            length | {name: value for name, value in decoding.items() if value is not None}
        )

    def _written(self, examples: Examples, rows: np.ndarray, settings: Mapping[str, Any]) -> list[list[int]]:
        fixed = {"use_cache": True, "stopping_criteria": StoppingCriteriaList([_UntilCancelled(self)])}
        sources = [examples.tokens.row(row) for row in rows]
        return seq2seq.generate_ids(self.model, sources, **{**fixed, **settings, "return_dict_in_generate": False})

    def _decoded(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)).strip()

    def _attention(self, source: list[int], target: list[int]) -> dict[str, Any]:
        most = most_tokens(self.model.config, _ATTENTION_PIECES)
        return seq2seq.cross_attention(without_wrapper(self.model), self.tokenizer, source[:most], target[:most])


class _UntilCancelled(StoppingCriteria):
    def __init__(self, task: Task) -> None:
        self._task = task

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        self._task.check_cancelled()
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def _inputs(batch: Batch) -> Batch:
    return {
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "decoder_input_ids": batch["before"],
        "decoder_attention_mask": batch["target_mask"],
        "use_cache": False,
    }
