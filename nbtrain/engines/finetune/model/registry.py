"""One class per --task."""

from nbtrain.engines.finetune.model.classify import Classify
from nbtrain.engines.finetune.model.embed import Embed
from nbtrain.engines.finetune.model.language import CausalLanguage, MaskedLanguage
from nbtrain.engines.finetune.model.multilabel import Multilabel
from nbtrain.engines.finetune.model.ner import Ner
from nbtrain.engines.finetune.model.qa import QuestionAnswering
from nbtrain.engines.finetune.model.regress import Regress
from nbtrain.engines.finetune.model.seq2seq import Seq2Seq
from nbtrain.engines.finetune.model.task import Task

TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "multilabel": Multilabel,
    "regress": Regress,
    "ner": Ner,
    "qa": QuestionAnswering,
    "seq2seq": Seq2Seq,
    "embed": Embed,
    "lm": CausalLanguage,
    "mlm": MaskedLanguage,
}
