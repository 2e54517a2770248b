"""Training a translator. What is evaluated and saved is a second model, which subclasses derive from the first."""

import dataclasses
from abc import abstractmethod
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from transformers import set_seed

from nbtrain.engines.nmt_compress.compress import compact
from nbtrain.engines.nmt_compress.compress.storage import Tensors
from nbtrain.engines.nmt_compress.data import sides
from nbtrain.engines.nmt_compress.metrics import Scorer
from nbtrain.engines.nmt_compress.options import ENGINE_NAME, NmtOptions
from nbtrain.engines.nmt_compress.translator import Translator
from nbtrain.engines.nmt_compress.views import Views
from nbtrain.models.folders import write_notes
from nbtrain.models.lora import add_lora
from nbtrain.models.saving import save_model
from nbtrain.models.seq2seq import pair_batch
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, pairs_of
from nbtrain.training.layout import Batch
from nbtrain.training.losses import summed_cross_entropy
from nbtrain.training.objective import Objective, on_device
from nbtrain.training.ranks import map_rows
from nbtrain.training.tokens import Rows

_WEIGHTS = "weights.safetensors"


class Learner(torch.nn.Module):
    """Applies the output layer only where there is a label."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        computed = compact.sinusoids(model)
        for name, weight in () if hasattr(model, "peft_config") else model.named_parameters():
            weight.requires_grad_(not name.startswith(computed))
        self._scale = model.config.d_model**-0.5 if getattr(model.config, "scale_decoder_outputs", False) else 1.0
        # Marian's zero row must get no gradient, from the output layer or from the decoder's first input.
        self._rows = compact.start_row(model)
        if self._rows is not None:
            model.get_decoder().embed_tokens.padding_idx = self._rows

    def forward(self, batch: Batch, smoothing: float = 0.0) -> torch.Tensor:
        model, mask, labels = self.model, batch["attention_mask"], batch["labels"]
        encoded = model.get_encoder()(input_ids=batch["input_ids"], attention_mask=mask)[0]
        hidden = model.get_decoder()(
            input_ids=batch["before"],
            attention_mask=batch["target_mask"],
            encoder_hidden_states=encoded,
            encoder_attention_mask=mask,
            use_cache=False,
        )[0]
        bias = getattr(model, "final_logits_bias", None)
        return summed_cross_entropy(
            hidden.flatten(0, 1).index_select(0, batch["places"]) * self._scale,
            model.lm_head.weight[: self._rows],
            None if bias is None else bias[0, : self._rows],
            labels.flatten().index_select(0, batch["places"]),
            smoothing,
        )


class TranslationObjective(Objective):
    evaluation_effort = 2.0
    fast_paths = frozenset({"layers", "graphs"})
    shows_map = True
    evaluates_a_copy = True

    def __init__(
        self, trained: Translator, train: tuple[Rows, Rows], held: pd.DataFrame, options: NmtOptions, context: Context
    ) -> None:
        assert options.best_by
        self.trained, self.train, self.options, self.context = trained, train, options, context
        self.model, self.evaluated = Learner(trained.model), trained.copy() if self.evaluates_a_copy else trained
        self.lengths = np.maximum(train[0].lengths, train[1].lengths)
        self.best_by, self.eval_rows, self._longest = options.best_by, len(held), int(self.lengths.max())
        self.batch_tokens = None if options.batch_size else options.batch_tokens
        sources, references = sides(held)
        self._sources = trained.clipped(trained.encode(sources))
        self._targets = trained.clipped(trained.encode(references, target=True))
        self._scorer = Scorer(references)
        self.views = Views(held, context)

    @abstractmethod
    def derive(self, step: int) -> None:
        """Make `evaluated` what would be saved now."""

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        sources, targets = ([side.row(row) for row in rows] for side in self.train)
        batch = pair_batch(self.trained.model.config, sources, targets, self.layout, self._longest)
        return batch, sum(map(len, targets))

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return model(batch, self.options.label_smoothing)

    def held_loss(self, translator: Translator) -> float:
        learner = Learner(translator.model).eval()

        def work(rows: np.ndarray) -> list[float]:
            sources, targets = ([side[row] for row in rows] for side in (self._sources, self._targets))
            batch = on_device(pair_batch(translator.model.config, sources, targets), translator.model.device)
            return [float(learner(batch)) / len(rows)] * len(rows)

        losses = map_rows(translator.batches(self._sources, 2), work, self.context)
        return float(sum(losses) / sum(map(len, self._targets)))

    def evaluate(self, step: int) -> Evaluation:
        """Evaluate with greedy decoding, for speed. The stage's result is scored with beams."""
        evaluated = self.evaluated
        evaluated.model.to(self.trained.model.device)
        self.derive(step)
        if not np.isfinite(loss := self.held_loss(evaluated)):
            return Evaluation({"loss": loss})
        outputs = map_rows(
            evaluated.batches(self._sources, 1),
            lambda rows: evaluated.generate([self._sources[row] for row in rows], num_beams=1),
            self.context,
        )
        translations = [evaluated.decode(ids) for ids in outputs]
        if self.context.is_main:
            with self.context.report.view("Samples"):
                self.views.translations(step, evaluated, self._sources, outputs, translations)
            if self.shows_map:
                with self.context.report.view("Embeddings"):
                    self.state["places"] = self.views.vocabulary(step, evaluated, self.train, self.state.get("places"))
        compared = pairs_of(self._scorer.references, translations)
        return Evaluation({"loss": loss, **self._scorer.scores(translations)}, compared=compared)

    def save_for_resume(self, folder: Path) -> None:
        save_file(self.resume_state(), folder / _WEIGHTS)

    def resume_state(self) -> Tensors:
        return weights_of(self.trained)

    def restore(self, folder: Path) -> Tensors:
        saved = load_file(folder / _WEIGHTS)
        put_weights(self.trained, saved)
        return saved


def weights_of(translator: Translator) -> Tensors:
    return {name: weight.detach().to("cpu", copy=True) for name, weight in compact.named_weights(translator.model)}


@torch.no_grad()
def put_weights(translator: Translator, weights: Tensors) -> None:
    for name, weight in compact.named_weights(translator.model):
        weight.copy_(weights[name])


class BaseObjective(TranslationObjective):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recent: deque[Tensors] = deque(maxlen=self.options.average)
        self._step = self._derived_step = -1

    def after_step(self, step: int, total: int) -> None:
        self._step = step

    def derive(self, step: int) -> None:
        """Take the mean of the last few evaluations' weights, for as many as give the lowest loss."""
        if step and self.state.get("averaged_step") != step:
            self.state["averaged_step"] = step
            self._recent.append(weights_of(self.trained))
        recent = list(self._recent) or [weights_of(self.trained)]

        def loss_of(count: int) -> float:
            put_weights(
                self.evaluated, {name: sum(part[name] for part in recent[-count:]) / count for name in recent[0]}
            )
            return self.held_loss(self.evaluated) if len(recent) > 1 else 0.0

        loss_of(min(sorted({1, (len(recent) + 1) // 2, len(recent)}), key=loss_of))
        self._step = self._derived_step = step

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        (self.evaluated if self._step == self._derived_step != -1 else self.trained).save(models / "base")

    def resume_state(self) -> Tensors:
        recent = {f"{age}/{name}": weight for age, part in enumerate(self._recent) for name, weight in part.items()}
        return super().resume_state() | recent

    def restore(self, folder: Path) -> Tensors:
        saved = super().restore(folder)
        for age in sorted({int(key.partition("/")[0]) for key in saved if "/" in key}):
            self._recent.append({name: saved[f"{age}/{name}"] for name in saved if "/" not in name})
        return saved


class AdapterObjective(TranslationObjective):
    """With --lora. Only the adapters are saved until the end, and no second model is held."""

    evaluates_a_copy = False

    def __init__(
        self,
        translator: Translator,
        train: tuple[Rows, Rows],
        held: pd.DataFrame,
        options: NmtOptions,
        context: Context,
    ) -> None:
        set_seed(options.seed)
        self._adapted = add_lora(translator.model, options)
        super().__init__(translator, train, held, options, context)

    def derive(self, step: int) -> None:
        """The model is evaluated as it is."""

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save_model(self._adapted, self.trained.tokenizer, models / "base")
        write_notes(models / "base", ENGINE_NAME, dataclasses.asdict(self.trained.spec))

    def resume_state(self) -> Tensors:
        return {name: one.detach().cpu() for name, one in self.trained.model.named_parameters() if one.requires_grad}

    def restore(self, folder: Path) -> Tensors:
        saved = load_file(folder / _WEIGHTS)
        self.trained.model.load_state_dict(saved, strict=False)
        return saved
