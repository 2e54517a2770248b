"""One class per --task."""

from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.engines.finetune.tasks.classify import Classify
from nbtrain.engines.finetune.tasks.language import CausalLanguage, MaskedLanguage
from nbtrain.engines.finetune.tasks.ner import Ner
from nbtrain.engines.finetune.tasks.regress import Regress

TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "regress": Regress,
    "ner": Ner,
    "lm": CausalLanguage,
    "mlm": MaskedLanguage,
}
