"""Training a variant, so that it wins back what compression costs."""

from pathlib import Path
from typing import Any

import torch

from nbtrain.engines.nmt_compress.model import compact
from nbtrain.engines.nmt_compress.model.codes import CodedEmbedding, relative_error
from nbtrain.engines.nmt_compress.model.storage import Tensors, kept_mask, rounded_to_four_bits
from nbtrain.engines.nmt_compress.model.translator import Translator
from nbtrain.engines.nmt_compress.recipes import Recipe
from nbtrain.engines.nmt_compress.train.objective import TranslationObjective

_MASK_STEPS, _PRUNING_SHARE = 10, 0.5
_EXACT = "exact/"


class RecoveryObjective(TranslationObjective):
    """Every evaluation is of the variant as it would be stored, at its final sparsity, so any may be the best.

    Under int4 the model trains with rounded weights, and each update is added to exact ones beside them. That is the
    straight-through estimator.
    """

    shows_map = False

    def __init__(self, recipe: Recipe, original_table: torch.Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recipe, self._original_table = recipe, original_table
        self._pruned = compact.prunable(self.trained.model) if recipe.prune else {}
        self._masks: Tensors = {}
        self._rounded = compact.matrices(self.trained.model) if recipe.int4 else {}
        self._exact = {name: weight.detach().clone() for name, weight in self._rounded.items()}
        self._round()
        if recipe.distill and recipe.codes:
            # A word sums one vector from each book, so at the full rate a student's long training would scramble it.
            books = [part.books for part in self.trained.model.modules() if isinstance(part, CodedEmbedding)]
            self.lr_groups = ((books, recipe.codes[0] ** -0.5),)

    @torch.no_grad()
    def _round(self) -> None:
        self._before_update = {name: rounded_to_four_bits(exact) for name, exact in self._exact.items()}
        for name, weight in self._rounded.items():
            weight.copy_(self._before_update[name])

    def _stored(self) -> Tensors:
        return compact.compress(self.trained.model, self._recipe, self._exact)

    def derive(self, step: int) -> None:
        compact.restore(self.evaluated.model, self._stored(), self._recipe)

    @torch.no_grad()
    def after_step(self, step: int, total: int) -> None:
        """Sparsity rises on the cubic schedule through the first half, and the second half mends the damage."""
        for name, weight in self._rounded.items():
            self._exact[name] += weight - self._before_update[name]
        pruned = {name: self._exact.get(name, weight) for name, weight in self._pruned.items()}
        end = max(int(_PRUNING_SHARE * total), 1)
        if not self._masks or step == end or (step < end and step % _MASK_STEPS == 0):
            sparsity = self._recipe.prune * (1 - (1 - min(step / end, 1)) ** 3)
            self._masks = {name: kept_mask(weight, sparsity) for name, weight in pruned.items()}
        for name, weight in pruned.items():
            weight.mul_(self._masks[name].to(weight.device))
        self._round()

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        values = {"sparsity": sparsity_of(self.trained)} if self._recipe.prune else {}
        if self._recipe.codes:
            table = compact.input_table(self.trained.model).weight
            values["reconstruction_error"] = relative_error(self._original_table.to(table.device), table)
        return values

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        self.trained.save(models / self.context.folder.name, self._stored())

    def resume_state(self) -> Tensors:
        return super().resume_state() | {_EXACT + name: exact.cpu() for name, exact in self._exact.items()}

    def restore(self, folder: Path) -> Tensors:
        saved = super().restore(folder)
        self._exact = {name: saved[_EXACT + name].to(exact.device) for name, exact in self._exact.items()}
        self._round()
        self._masks = {name: self._exact.get(name, weight) != 0 for name, weight in self._pruned.items()}
        return saved


def sparsity_of(translator: Translator) -> float:
    matrices = compact.prunable(translator.model).values()
    return 1 - sum(int(weight.count_nonzero()) for weight in matrices) / sum(weight.numel() for weight in matrices)
