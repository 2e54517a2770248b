from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from nbtrain.core.errors import InputError
from nbtrain.core.options import Choice, Function, Integer, Names, Number, Text, flag_of, option, redeclared
from nbtrain.data.kinds import CATEGORY, NUMBER
from nbtrain.data.sources import Data, ReadHints, Source
from nbtrain.training.options import Model, Options, eval_help

MOST_HELD_OUT = 200_000
_RECOMMEND = "recommend"
_OF_RECOMMENDING = ("user", "item", "users", "items")
_NOT_OF_RECOMMENDING = {
    "model": "A recommender is fitted to the whole log, so give it the earlier events too",
    "group": "Each user's latest events are held out",
    "keep_overlap": "An item that a user has had is never recommended",
    "rank_by": "Each user's items are ranked among the whole catalogue",
    **dict.fromkeys(("weight", "class_weight"), "All events count alike, and --label can name a rating"),
    **dict.fromkeys(("wide", "deep", "cross"), "Every column of --users and --items is read, unless --ignore names it"),
    **dict.fromkeys(("min_show", "max_age"), "No item is evicted"),
    "show_slot": "There is no Embeddings tab",
}
"""The options that mean nothing to a recommender, each with the reason."""


class Columns(Names):
    """An empty text is no columns."""

    def convert(self, value: Any) -> list[str]:
        return [name for name in super().convert(value) if name]


class Sizes(Columns):
    def convert(self, value: Any) -> list[Any]:
        return [Integer().convert(size) for size in super().convert(value)]


class LabelNames(Text):
    """Kept as one text, since a column's own name may hold a comma."""

    def convert(self, value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else super().convert(value)


class Tasks(Names):
    def convert(self, value: Any) -> list[str]:
        return [Choice(*self.suggestions()).convert(name.strip()) for name in super().convert(value)]

    def suggestions(self) -> tuple[str, ...]:
        return ("classify", "regress", _RECOMMEND)


def _columns(help: str) -> Any:
    return option(None, Columns("COLUMN,..."), help, group="Data")


@dataclass(frozen=True, kw_only=True)
class WideDeepOptions(Options):
    eval: Source | float | None = redeclared(Options, "eval", help=eval_help(MOST_HELD_OUT))
    label: str | None = option(
        None, LabelNames("COLUMN,..."), "The column to predict, or several. Default: inferred.", group="Data"
    )
    task: list[str] | None = option(
        None,
        Tasks("classify|regress|recommend"),
        "For all labels, or one for each, as in classify,regress. recommend chooses items for users, from a log of "
        "events. Default: classify, between two values.",
        group="Task",
    )
    user: str | None = option(None, Text("COLUMN"), "To recommend: whose event it is. Default: inferred.", group="Task")
    item: str | None = option(None, Text("COLUMN"), "To recommend: the event's item. Default: inferred.", group="Task")
    users: Source | None = option(None, Data(), "To recommend: a table with a row about each user.", group="Task")
    items: Source | None = option(
        None, Data(), "To recommend: a table with a row about each item, such as its title.", group="Task"
    )
    weight: str | None = option(None, Text("COLUMN"), "How much each row counts in training.", group="Task")
    rank_by: str | None = option(
        None,
        Text("COLUMN"),
        "Also score the order of rows that share this column's value, such as a user or a query, by gauc and ndcg.",
        group="Evaluation",
    )
    positive: str | None = option(
        None,
        LabelNames("LABEL"),
        "The value to predict against all others, or one for each label. Default: 1 or true, else the rarer.",
        group="Task",
    )
    class_weight: str | None = option(
        None,
        Choice("balanced"),
        "Weigh each class by the inverse of its frequency. Probabilities are then not calibrated.",
        group="Task",
    )
    wide: list[str] | None = _columns('The slots of the linear part. Default: all; "" is none.')
    deep: list[str] | None = _columns('The slots of the deep part. Default: all; "" is none.')
    cross: list[str] | None = option(
        None, Columns("A:B,..."), "Combinations of columns, as more slots of the linear part.", group="Data"
    )
    ignore: list[str] | None = _columns("Columns to leave out.")
    categorical: list[str] | None = _columns("Columns that are categories, as --types would say.")
    numeric: list[str] | None = _columns("Columns that are numbers, as --types would say.")

    model: str | None = option(
        None, Model(), "An earlier run, as run:NAME, or its export, to go on from with new data.", group="Model"
    )
    arch: str | None = option(
        None,
        Choice("widedeep", "deepfm", "dcn", "mmoe"),
        "The dense part. Default: widedeep, with lower layers that labels share.",
        group="Model",
    )
    tower: Callable[..., Any] | None = option(
        None,
        Function("embeddings", "numbers"),
        "In place of --arch: f(embeddings, numbers), from Keras tensors to a logit for each label.",
        group="Model",
    )
    embed_size: int | None = option(
        None, Integer(max=1024), "The length of each sign's vector. Default: 8.", group="Model"
    )
    hidden_size: list[int] | None = option(None, Sizes("N,..."), "The dense layers. Default: 256,128.", group="Model")

    optimizer: str | None = option(
        None,
        Choice("adagrad", "adam", "ftrl"),
        "For the sparse table; the dense part uses Adam. Default: adagrad.",
        group="Training",
    )
    sparse_lr: float | None = option(
        None,
        Number(above=0),
        "The table's learning rate. Default: chosen for the optimiser.",
        group="Training",
        changeable=True,
    )
    show_decay: float = option(
        0.98, Number(above=0, max=1), "Show and click counts are multiplied by this after each pass.", group="Training"
    )
    min_show: float = option(
        0.0, Number(min=0), "After each pass, evict signs whose show count is below this.", group="Training"
    )
    max_age: int | None = option(
        None, Integer(), "After each pass, evict signs that this many passes in a row have not seen.", group="Training"
    )
    show_slot: str | None = option(
        None,
        Text("COLUMN"),
        "The slot for the Embeddings tab. Default: one with many values.",
        group="Evaluation",
        identifies=False,
    )

    naming_options: ClassVar[tuple[str, ...]] = ("label", "user", "item")

    @property
    def recommends(self) -> bool:
        return _RECOMMEND in (self.task or ())

    @property
    def read_hints(self) -> ReadHints:
        kinds = dict.fromkeys(self.categorical or (), CATEGORY) | dict.fromkeys(self.numeric or (), NUMBER)
        return replace(super().read_hints, types=kinds | (self.types or {}))

    @property
    def split(self) -> dict[str, str]:
        return {name: column for name in ("split_by", "group") if (column := getattr(self, name))}

    def __post_init__(self) -> None:
        given = [name for name in _OF_RECOMMENDING if getattr(self, name) is not None]
        if given and not self.task:
            object.__setattr__(self, "task", [_RECOMMEND])
        if self.recommends:
            self._check_recommending()
        elif given:
            raise InputError(f"{flag_of(given[0])} is for --task recommend. Leave it out, or change the task.")
        super().__post_init__()
        if self.tower and self.arch:
            raise InputError("--tower takes the place of --arch. Keep one.")
        for name in ("wide", "deep", "cross", "ignore", "categorical", "numeric") if self.model else ():
            if getattr(self, name) is not None:
                raise InputError(f"--model keeps the earlier model's slots, so --{name} cannot apply. Leave it out.")
        if both := set(self.categorical or ()) & set(self.numeric or ()):
            raise InputError(f"{min(both)} is in both --categorical and --numeric. Keep one.")
        if self.wide == [] and self.deep == [] and not self.cross:
            raise InputError("--wide and --deep are both empty, so the model would have no input. Leave one out.")

    def _check_recommending(self) -> None:
        if self.task != [_RECOMMEND]:
            raise InputError("--task recommend cannot be joined with other tasks. Give it alone.")
        for name, reason in _NOT_OF_RECOMMENDING.items():
            if getattr(self, name) not in (None, 0):
                raise InputError(f"{flag_of(name)} does not go with --task recommend. {reason}. Leave it out.")


def is_recommending(options: Mapping[str, Any]) -> bool:
    """Say so of a run's options as JSON."""
    return _RECOMMEND in (options.get("task") or ())
