"""A class for each --task. None of them imports a framework; their torch side is in heads/."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.engines.finetune.tasks.classify import Classify
from nbtrain.engines.finetune.tasks.columns import ClassifyColumns, MultilabelColumns, RegressColumns
from nbtrain.engines.finetune.tasks.embed import Embed
from nbtrain.engines.finetune.tasks.language import CausalLanguage, MaskedLanguage
from nbtrain.engines.finetune.tasks.multilabel import Multilabel
from nbtrain.engines.finetune.tasks.ner import Ner
from nbtrain.engines.finetune.tasks.photos import ClassifyPhotos, MultilabelPhotos, RegressPhotos
from nbtrain.engines.finetune.tasks.qa import Questions
from nbtrain.engines.finetune.tasks.regress import Regress
from nbtrain.engines.finetune.tasks.rerank import Rerank
from nbtrain.engines.finetune.tasks.seq2seq import Seq2Seq
from nbtrain.models.folders import read_notes

# In the order in which they are asked whether a table is theirs.
_KINDS = (Regress, Multilabel, Classify, MaskedLanguage, CausalLanguage, Questions, Embed, Seq2Seq, Ner, Rerank)
TASKS: dict[str, type[Task]] = {kind.name: kind for kind in _KINDS}
OF_PHOTOS: dict[str, type[Task]] = {kind.name: kind for kind in (RegressPhotos, MultilabelPhotos, ClassifyPhotos)}
WITH_COLUMNS: dict[str, type[Task]] = {kind.name: kind for kind in (RegressColumns, MultilabelColumns, ClassifyColumns)}


def kinds_for(settings: Mapping[str, Any]) -> dict[str, type[Task]]:
    """Return the tasks that read what a run's options or a model's notes say."""
    return OF_PHOTOS if settings.get("image") else WITH_COLUMNS if settings.get("features") else TASKS


def saved_task(folder: Path) -> Task | None:
    """Return the task of a model that %finetune wrote."""
    notes = read_notes(folder, "finetune")
    return kinds_for(notes)[notes["task"]].load(folder) if notes else None


def foreign_task(name: str, config: Any) -> Task:
    """Return the task of anyone else's model. A cross-encoder or a sentence encoder is one, whatever its head."""
    kinds: list[type[Task]] = [*OF_PHOTOS.values(), Rerank, Embed, *TASKS.values()]
    for kind in kinds:
        if task := kind.of_foreign(name, config):
            return task
    raise InputError(f"{name} has no head for any of %finetune's tasks, so there is nothing to try it on.")
