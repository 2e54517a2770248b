"""The head that writes a text from a text."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSeq2SeqLM

from nbtrain.core.errors import InputError, listing
from nbtrain.data.findings import Findings
from nbtrain.data.values import as_texts
from nbtrain.engines.finetune.heads.base import Examples, Head
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.tasks.seq2seq import Seq2Seq, references_of
from nbtrain.engines.finetune.tasks.text_scores import rouge
from nbtrain.engines.predictor import Prompt, single_or_listed, texts_only
from nbtrain.models import seq2seq
from nbtrain.models.attention import most_tokens
from nbtrain.models.generation import Decoding, seeded
from nbtrain.models.lora import without_wrapper
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics, Tally
from nbtrain.training.layout import Batch, Layout
from nbtrain.training.losses import TokenScorer
from nbtrain.training.objective import on_device
from nbtrain.training.reporter import Reporter, panel_table, with_row_names
from nbtrain.training.tokens import Tokens, batches_by_tokens
from nbtrain.training.verdict import Baseline

_BATCH_TOKENS, _BATCH_ROWS, _SHOWN_TEXTS, _ATTENTION_PIECES = 8192, 64, 8, 40
# What a checkpoint was tuned to for its own data, such as 56 tokens at least for news, would fight the user's.
_NOT_INHERITED = ("max_length", "min_length", "length_penalty", "early_stopping", "no_repeat_ngram_size")


@dataclasses.dataclass
class _Targets:
    references: list[list[str]]
    tokens: Tokens
    """Of each row's first reference."""
    cut: int


class Seq2SeqHead(Head):
    task: Seq2Seq
    auto_class = AutoModelForSeq2SeqLM
    evaluation_effort = 1.5
    shows_texts = True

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
        if self.task.num_beams:  # So that plain `generate` on an export writes what `predict` does.
            own = {"num_beams": self.task.num_beams, "max_new_tokens": self.task.target_length}
            for name, value in (dict.fromkeys(_NOT_INHERITED) | own).items():
                setattr(bare.generation_config, name, value)
            bare.generation_config._from_model_config = False

    def texts(self, frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"text": self.task.sources(frame)})

    def targets(self, frame: pd.DataFrame) -> _Targets:
        references = references_of(frame[self.task.label])
        ids, cut = self.task.encode_targets(self.tokenizer, [texts[0] for texts in references])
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
        """Return, for each row, the reference's summed loss and the ids that the model writes.

        The encoder runs once for both.
        """
        batch = on_device(self.batch(examples, rows, ())[0], self.model.device)
        encoder = without_wrapper(self.model).get_encoder()
        encoded = {"encoder_outputs": encoder(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])}
        losses = -self.scorer.log_probabilities(self.model, _inputs(batch) | encoded, batch["labels"])[0].sum(1)
        if not losses.isfinite().all():
            return [(loss, []) for loss in losses.tolist()]
        return list(zip(losses.tolist(), self._written(examples, rows, self._decoding({}), **encoded), strict=True))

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
        return self.beside_texts(examples, examples.frame[self.task.label].tolist(), results)

    def sample_tables(self, examples: Examples, scored: Evaluation, report: Reporter) -> list[dict[str, Any]]:
        assert scored.predictions is not None
        rows = np.unique(np.linspace(0, len(examples.frame) - 1, _SHOWN_TEXTS).astype(int))
        shown = scored.predictions.iloc[rows].assign(truth=[examples.targets.references[row][0] for row in rows])
        return [panel_table("The same rows at each step", with_row_names(shown.rename(columns={"score": "rouge_l"})))]

    def attention(self, examples: Examples, outputs: list[Any]) -> list[Any]:
        rows = np.argsort(examples.tokens.lengths, kind="stable")[:2]
        return [self._attention(examples.tokens.row(row).tolist(), outputs[row][1]) for row in rows if outputs[row][1]]

    def baseline(self, train: Examples, held: Examples, before: Metrics) -> list[Baseline]:
        usual = int(np.median([len(texts[0]) for texts in train.targets.references]))
        openings = [text[:usual] for text in as_texts(held.frame[self.task.text[-1]])]
        tally = rouge(openings, held.targets.references)
        copying = Baseline.of(self.task.measures, "rouge_l", tally, "copying the start of each text gives")
        return [copying, Baseline.before("rouge_l", before)]

    def take_options(self, train: Examples, options: FinetuneOptions, context: Context, findings: Findings) -> None:
        share = train.targets.cut / len(train.frame)
        message = f"{share:.1%} of the training targets were truncated to {self.task.target_length:,} tokens."
        if share > 0.05:
            findings.warnings.append(f"{message} Raise --max-target-length, or the model cannot write them whole.")
        else:
            findings.notes.append(message)

    def default_lr(self, config: Any, options: FinetuneOptions) -> float:
        usual = super().default_lr(config, options)
        # T5's weights are many times larger than other models', and its docs advise rates to match.
        return min(4 * usual, 2e-3) if "t5" in config.model_type else usual

    def predict(self, frame: pd.DataFrame, **decoding: Any) -> pd.DataFrame:
        return pd.DataFrame({"prediction": single_or_listed(self._texts(frame, decoding))})

    def write(self, prompts: list[Prompt], decoding: Mapping[str, Any]) -> list[list[str]]:
        if len(self.task.text) > 1:
            raise InputError(f"This model reads {listing(self.task.text)}. Give predict a table with those columns.")
        texts = texts_only(prompts, "it was trained on texts and their targets")
        return self._texts(pd.DataFrame({self.task.text[0]: texts}), decoding) if texts else []

    def _texts(self, frame: pd.DataFrame, given: Mapping[str, Any]) -> list[list[str]]:
        """Return, for each row, the text of each sequence that was asked for."""
        examples, decoding = self.examples(frame, labelled=False), self._decoding(given)
        texts: dict[int, list[str]] = {}
        batches = self.inference_batches(examples, max(decoding.width, self.model.generation_config.num_beams or 1))
        # A seeded sample must not depend on its neighbours.
        for rows in batches if decoding.seed is None else np.arange(len(frame))[:, None]:
            with seeded(decoding.seed, self.model.device):
                written = [self._decoded(ids) for ids in self._written(examples, rows, decoding)]
            each = len(written) // len(rows)
            texts |= {row: written[number * each : (number + 1) * each] for number, row in enumerate(rows.tolist())}
        return [texts[row] for row in range(len(frame))]

    def _decoding(self, given: Mapping[str, Any]) -> Decoding:
        most = self.model.generation_config.max_new_tokens or self.task.target_length
        return Decoding.checked(given).with_defaults(max_new_tokens=most, max_length=None)

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        return {"pieces": [[result["prediction"], None]]}

    def attention_of(self, frame: pd.DataFrame, result: pd.Series, most: int) -> Any:
        target = self.task.encode_targets(self.tokenizer, [result["prediction"]])[0][0]
        return self._attention(self.examples(frame, labelled=False).tokens.row(0).tolist(), target)

    def _written(self, examples: Examples, rows: np.ndarray, decoding: Decoding, **encoded: Any) -> list[list[int]]:
        sources = [examples.tokens.row(row) for row in rows]
        return seq2seq.generate_ids(self.model, sources, decoding, lambda: self.check_cancelled(), **encoded)

    def _decoded(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)).strip()

    def _attention(self, source: list[int], target: list[int]) -> dict[str, Any]:
        most = most_tokens(self.model.config, _ATTENTION_PIECES)
        return seq2seq.cross_attention(without_wrapper(self.model), self.tokenizer, source[:most], target[:most])


def _inputs(batch: Batch) -> Batch:
    return {
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "decoder_input_ids": batch["before"],
        "decoder_attention_mask": batch["target_mask"],
        "use_cache": False,
    }
