"""Training a translator. What is evaluated and saved is a second model, which subclasses derive from the first."""

from abc import abstractmethod
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file

from nbtrain.engines.nmt_compress.data import sides
from nbtrain.engines.nmt_compress.metrics import Scorer
from nbtrain.engines.nmt_compress.model import compact
from nbtrain.engines.nmt_compress.model.codes import relative_error
from nbtrain.engines.nmt_compress.model.storage import Tensors, kept_mask
from nbtrain.engines.nmt_compress.model.translator import Translator
from nbtrain.engines.nmt_compress.options import NmtOptions
from nbtrain.engines.nmt_compress.recipes import Recipe
from nbtrain.engines.nmt_compress.views import Views
from nbtrain.models.seq2seq import pair_batch
from nbtrain.training.context import Context
from nbtrain.training.layout import Batch
from nbtrain.training.losses import summed_cross_entropy
from nbtrain.training.objective import Objective, on_device
from nbtrain.training.own_metrics import pairs_of
from nbtrain.training.progress import Evaluation
from nbtrain.training.ranks import map_rows
from nbtrain.training.tokens import Rows

_WEIGHTS = "weights.safetensors"
_MASK_STEPS, _PRUNING_SHARE = 10, 0.5


class Learner(torch.nn.Module):
    """Applies the output layer only where there is a label."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        for name, weight in model.named_parameters():
            weight.requires_grad_("embed_positions" not in name)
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

    def __init__(
        self, trained: Translator, train: tuple[Rows, Rows], held: pd.DataFrame, options: NmtOptions, context: Context
    ) -> None:
        assert options.best_by
        self.trained, self.train, self.options, self.context = trained, train, options, context
        self.model, self.evaluated = Learner(trained.model), trained.copy()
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
        """Greedily, for speed. The stage's result is scored with beams."""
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
        """The mean of the last few evaluations' weights, for as many as give the lowest loss."""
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


class RecoveryObjective(TranslationObjective):
    """Every evaluation is of the variant as it would be stored, at its final sparsity, so any may be the best."""

    shows_map = False

    def __init__(self, recipe: Recipe, original_table: torch.Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recipe, self._original_table = recipe, original_table
        self._pruned = compact.prunable(self.trained.model) if recipe.prune else {}
        self._masks: Tensors = {}

    def derive(self, step: int) -> None:
        compact.restore(self.evaluated.model, compact.compress(self.trained.model, self._recipe), self._recipe)

    @torch.no_grad()
    def after_step(self, step: int, total: int) -> None:
        """Sparsity rises on the cubic schedule through the first half, and the second half mends the damage."""
        end = max(int(_PRUNING_SHARE * total), 1)
        if not self._masks or step == end or (step < end and step % _MASK_STEPS == 0):
            sparsity = self._recipe.prune * (1 - (1 - min(step / end, 1)) ** 3)
            self._masks = {name: kept_mask(weight, sparsity) for name, weight in self._pruned.items()}
        for name, weight in self._pruned.items():
            weight.mul_(self._masks[name].to(weight.device))

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        values = {"sparsity": sparsity_of(self.trained)} if self._recipe.prune else {}
        if self._recipe.codes:
            table = self.trained.model.get_input_embeddings().weight
            values["reconstruction_error"] = relative_error(self._original_table.to(table.device), table)
        return values

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        self.trained.save(models / self.context.folder.name, compact.compress(self.trained.model, self._recipe))

    def restore(self, folder: Path) -> Tensors:
        saved = super().restore(folder)
        self._masks = {name: weight != 0 for name, weight in self._pruned.items()}
        return saved


def sparsity_of(translator: Translator) -> float:
    matrices = compact.prunable(translator.model).values()
    return 1 - sum(int(weight.count_nonzero()) for weight in matrices) / sum(weight.numel() for weight in matrices)
