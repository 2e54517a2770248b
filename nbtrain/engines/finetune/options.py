from dataclasses import dataclass

from nbtrain.core.errors import InputError
from nbtrain.core.option_types import Choice, Integer, Names, Number, Switch, Text, Texts
from nbtrain.core.options import flag_of, option
from nbtrain.training.torch_options import PretrainedOptions

CORPUS_TASKS = ("lm", "mlm")
METRICS = {
    "classify": ("accuracy", "f1", "mcc", "loss", "roc_auc", "pr_auc"),
    "regress": ("rmse", "pearson", "spearman", "mae", "loss"),
    "ner": ("f1", "precision", "recall", "loss"),
    "lm": ("perplexity", "accuracy", "loss"),
    "mlm": ("perplexity", "accuracy", "loss"),
}
_ONLY_FOR = {
    "label": ("classify", "regress", "ner"),
    "positive": ("classify",),
    "class_weight": ("classify",),
    "block_size": CORPUS_TASKS,
    "line_by_line": CORPUS_TASKS,
    "prompts": CORPUS_TASKS,
    "mlm_probability": ("mlm",),
}


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(PretrainedOptions):
    task: str | None = option(None, Choice(*METRICS), "What to learn. Default: inferred from the data.", group="Task")
    text: list[str] | None = option(
        None,
        Names("COLUMN[,COLUMN]"),
        "The column of text or tokens, or two for a pair. Default: inferred.",
        group="Data",
    )
    label: str | None = option(
        None, Text("COLUMN"), "The column of labels, numbers or tags. Default: inferred.", group="Data"
    )
    max_length: int | None = option(
        None,
        Integer(min=4),
        "Cut texts to this many tokens. Default: the model's limit, up to 512.",
        group="Task",
        aliases=("max_seq_length",),
    )
    positive: str | None = option(
        None, Text("LABEL"), "The positive one of two classes. Default: 1 or true, else the rarer.", group="Task"
    )
    class_weight: str | None = option(
        None, Choice("balanced"), "Weigh each class by the inverse of its frequency.", group="Task"
    )
    block_size: int | None = option(
        None, Integer(min=4), "Language models: tokens per block. Default: 256.", group="Task"
    )
    line_by_line: bool = option(
        False, Switch(), "Language models: train on each line or row alone instead of packing.", group="Task"
    )
    prompts: list[str] | None = option(
        None,
        Texts(),
        "Language models: a text to continue or fill at each evaluation. Repeat it, or name a list.",
        group="Task",
    )
    mlm_probability: float | None = option(
        None, Number(above=0, max=1), "The share of tokens to mask. Default: 0.15.", group="Task"
    )
    from_scratch: bool = option(
        False, Switch(), "Take only the architecture and the tokenizer from --model.", group="Model"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.from_scratch and self.lora:
            flag = "--quantize" if self.quantize else "--lora"
            raise InputError(f"{flag} adapts trained weights, and --from-scratch has none. Keep one.")
        for name, tasks in _ONLY_FOR.items():
            if self.task and self.task not in tasks and getattr(self, name):
                raise InputError(
                    f"{flag_of(name)} is for --task {' or '.join(tasks)}, and this is {self.task}. "
                    "Leave it out, or set --task."
                )
        most = 2 if self.task in (None, "classify", "regress") else 1
        if self.text and len(self.text) > most and self.task:
            raise InputError(
                f"--text takes {'one or two columns' if most == 2 else 'one column'} here. "
                "Join the others into it first."
            )

    def why_ignored(self, key: str) -> str | None:
        if key == "label_smoothing_factor":
            if self.label_smoothing:
                return "--label-smoothing is given."
            return self.why_not_smoothed()
        return super().why_ignored(key)

    def why_not_smoothed(self) -> str | None:
        return "a regression has no labels to smooth." if self.task == "regress" else None
