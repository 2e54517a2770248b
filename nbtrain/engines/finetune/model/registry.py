"""One class per --task."""

from nbtrain.engines.finetune.model.classify import Classify
from nbtrain.engines.finetune.model.language import CausalLanguage, MaskedLanguage
from nbtrain.engines.finetune.model.ner import Ner
from nbtrain.engines.finetune.model.regress import Regress
from nbtrain.engines.finetune.model.task import Task

TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "regress": Regress,
    "ner": Ner,
    "lm": CausalLanguage,
    "mlm": MaskedLanguage,
}
