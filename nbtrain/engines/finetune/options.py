import dataclasses
from dataclasses import dataclass
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.options import (
    Choice,
    Columns,
    Function,
    Integer,
    Names,
    Number,
    Switch,
    Text,
    Texts,
    declared,
    flag_of,
    option,
    redeclared,
)
from nbtrain.data.sources import Data, DataOrFraction, Folder, Source
from nbtrain.data.split import SplitSettings
from nbtrain.engines.finetune.tasks import TASKS, kinds_for
from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.models.memory import Lengths, Workload, sizes_of
from nbtrain.training.evaluation import choose_metric
from nbtrain.training.options import Model
from nbtrain.training.torch_options import PretrainedOptions

_OF_TEXT_MODELS = ("teacher", "rival_model", "tokenizer", "max_length", "quantize")


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(PretrainedOptions):
    naming_options = ("text", "label", "features", "image")

    eval: Source | float | None = redeclared(
        PretrainedOptions,
        "eval",
        type=DataOrFraction(may_be_zero=True),
        help="Data that chooses the best checkpoint, or the share of DATA to hold out; 0 trains on every row. "
        "Default: a tenth, up to 5,000 rows.",
    )
    folds: int | None = option(
        None,
        Integer(min=2, max=50, metavar="K"),
        "Cross-validate: predict every row by a model that did not see it, then train one on all rows. "
        "Default: 3 to 5 for up to 1,000 rows.",
        group="Data",
    )
    stratify: bool = option(
        False,
        Switch(),
        "Hold out the same share of each class. Correcting a label may then move rows across the split.",
        group="Data",
    )
    task: str | None = option(
        None, Choice(*sorted(TASKS)), "What to learn. Default: inferred from the data.", group="Task"
    )
    text: list[str] | None = option(
        None,
        Names("COLUMN[,COLUMN]"),
        "The column of text or tokens; two for a pair or a question and its context; three for triplets. "
        "Default: inferred.",
        group="Data",
    )
    label: str | None = option(
        None,
        Columns("COLUMN[,COLUMN]"),
        "The column of labels, numbers, tags, answers or targets, or a column of 0 and 1 for each label. "
        "Default: inferred.",
        group="Data",
    )
    features: list[str] | None = option(
        None,
        Names("COLUMN,..."),
        "Columns to learn beside the text: categories, numbers, times, lists or further texts.",
        group="Data",
    )
    image: str | None = option(
        None, Text("COLUMN"), "The column of images, in place of a text. Default: inferred.", group="Data"
    )
    # The images' names and contents identify a run, wherever they lie.
    images: str | None = option(
        None, Folder(), "Where the images are. Default: found near DATA.", group="Data", identifies=False
    )
    weight: str | None = option(None, Text("COLUMN"), "How much each row counts in the training loss.", group="Data")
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
    loss: Any = option(
        None,
        Function("logits", "labels"),
        "Classifiers and regressors: train on f(logits, labels), which gives a loss for each row.",
        group="Training",
    )
    head_lr: float | None = option(
        None,
        Number(above=0),
        "The output layer's peak learning rate. Default: --lr, or more where there are many labels.",
        group="Training",
    )
    prefix: str | None = option(
        None, Text(), 'seq2seq and embed: put this before each text, such as "summarize: ".', group="Task"
    )
    passage_prefix: str | None = option(
        None, Text(), "embed: put this before each passage instead. Default: the model's own prompts.", group="Task"
    )
    max_target_length: int | None = option(
        None, Integer(min=2), "seq2seq: the most tokens to learn and to write. Default: 128.", group="Task"
    )
    num_beams: int | None = option(None, Integer(), "seq2seq: beams in decoding. Default: 1.", group="Task")
    stride: int | None = option(
        None,
        Integer(min=0),
        "qa: the tokens by which the windows of a long context overlap. Default: 128.",
        group="Task",
        aliases=("doc_stride",),
    )
    pooling: str | None = option(
        None,
        Choice("mean", "cls", "lasttoken"),
        "embed: how token vectors become one. Default: as the model says, else the mean.",
        group="Task",
    )
    corpus: Source | None = option(
        None,
        Data(splits=("train", "corpus", "test", "dev")),
        "embed and rerank: the passages that queries search. Default: all those of DATA.",
        group="Data",
    )
    negatives: int | None = option(
        None,
        Integer(min=0, max=100),
        "embed and rerank: mine this many hard negatives for each match. Default: 4 for a reranker that is given none.",
        group="Task",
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
    replay: float | None = option(
        None,
        Number(min=0, max=0.9),
        "lm: the share of trained tokens that are the starting model's replies to general prompts, to forget less.",
        group="Task",
    )
    mlm_probability: float | None = option(
        None, Number(above=0, max=1), "The share of tokens to mask. Default: 0.15.", group="Task"
    )
    rival_model: str | None = option(
        None,
        Model(),
        "A second sentence encoder. It takes the place of --model if its frozen vectors predict the labels better.",
        group="Model",
    )
    teacher: str | None = option(
        None, Model(), "classify: learn this larger classifier's probabilities, as in run:NAME.", group="Model"
    )
    unlabelled: Source | None = option(
        None, Data(), "More texts for --teacher to label.", group="Data", aliases=("unlabeled",)
    )
    from_scratch: bool = option(
        False, Switch(), "Take only the architecture and the tokenizer from --model.", group="Model"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.from_scratch and self.lora:
            flag = "--quantize" if self.quantize else "--lora"
            raise InputError(f"{flag} adapts trained weights, and --from-scratch has none. Keep one.")
        if self.unlabelled and not self.teacher:
            raise InputError("--unlabelled rows get their labels from --teacher. Add that, or leave them out.")
        if self.teacher and (self.folds or self.loss or self.weight or self.class_weight):
            raise InputError(
                "--teacher takes no --folds, --loss, --weight or --class-weight. Give those to the teacher."
            )
        for flag, others in (("features", ("image", "teacher", "deepspeed")), ("image", _OF_TEXT_MODELS)):
            if getattr(self, flag) and (other := next((name for name in others if getattr(self, name)), None)):
                raise InputError(f"--{flag} does not go with {flag_of(other)}. Keep one.")
        if self.from_scratch and self.replay:
            raise InputError("--replay keeps what a model knew, and --from-scratch starts with nothing. Keep one.")
        if self.task:
            self._check_task()
        if self.folds and (self.eval or self.split_by):
            raise InputError(
                f"--folds evaluates every row in turn, and {'--eval' if self.eval else '--split-by'} names other rows. "
                "Keep one. For data to score at the end, use --test."
            )
        if self.stratify and (self.shaping_columns or isinstance(self.eval, Source)):
            raise InputError("--stratify shapes a random split, which --group, --split-by and --eval DATA replace.")

    @property
    def is_frozen(self) -> bool:
        """Say whether only the output layer is fitted, as for photos where the recipe gives no length."""
        return bool(self.image) and not (self.epochs or self.max_steps)

    @property
    def holds_out(self) -> bool:
        return self.eval != 0 and not self.folds

    def why_ignored(self, name: str | None) -> str | None:
        if name == "label_smoothing":
            return "--label-smoothing is given." if self.label_smoothing else self.why_not_smoothed()
        return super().why_ignored(name)

    def why_not_smoothed(self) -> str | None:
        if self.loss:
            return "--loss takes the place of the cross-entropy."
        return self.kind.why_not_smoothed if self.task else None

    @property
    def kind(self) -> type[Task]:
        """Return the task's class, once the task is known."""
        assert self.task
        return kinds_for(vars(self)).get(self.task) or TASKS[self.task]

    @property
    def split_settings(self) -> SplitSettings:
        return dataclasses.replace(super().split_settings, folds=self.folds, stratify=self.stratify)

    def _check_task(self) -> None:
        for name in declared(FinetuneOptions):
            tasks = sorted(task for task, kind in TASKS.items() if name in kind.own_options)
            if tasks and self.task not in tasks and getattr(self, name):
                raise InputError(
                    f"{flag_of(name)} is for --task {' or '.join(tasks)}, and this is {self.task}. "
                    "Leave it out, or set --task."
                )
        if self.text and len(self.text) > (most := self.kind.most_texts):
            allowed = {1: "one column", 2: "one or two columns"}.get(most, f"up to {most} columns")
            raise InputError(f"--text takes {allowed} here. Join the others into it first.")


def resolve_defaults(options: FinetuneOptions, metrics: tuple[str, ...] | None) -> FinetuneOptions:
    """Fill in the defaults that the task settles. `metrics` are what --best-by may name, if that is known yet."""
    return dataclasses.replace(
        options,
        best_by=choose_metric(options.best_by, metrics, options.metric) if metrics else None,
        epochs=options.epochs or (None if options.max_steps or options.teacher or options.image else 3.0),
        batch_size=options.batch_size or options.kind.batch_size,
    )


def workloads(options: FinetuneOptions, lengths: Lengths, eval_rows: int | None = None) -> list[Workload]:
    if options.image or (model := sizes_of("--model", options.model)) is None:
        return []
    if options.from_scratch:
        model = model.in_float32()
    kind = options.kind
    work = Workload(
        (model if kind.predicts_tokens else model.without_vocabulary_layer(),),
        rows=options.batch_size or 1,
        length=lengths.longest,
        # An embedding model reads a text with its match, and both with all the others of the batch.
        tokens=lengths.longest * (1 if kind.splits else 2),
        splits=kind.splits,
        predicts_tokens=kind.predicts_tokens,
        sampled=3 if kind.writes else 0,
        eval_rows=eval_rows,
    )
    return [work]
