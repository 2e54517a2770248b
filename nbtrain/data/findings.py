"""What a look at the data turned up. `--check` returns this, and the Data tab shows it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import counted, listing
from nbtrain.core.events import unused_notes
from nbtrain.core.text import shortened, without_escapes
from nbtrain.data.columns import Table, find_column
from nbtrain.data.sources import ReadHints
from nbtrain.data.values import is_missing, printed

EXAMPLES = 3
_MOST_COLUMNS = 60
EXAMPLES_TITLE = "The first records, as the model gets them"
Example = list[tuple[str, bool]]
"""A record as the model gets it: pieces of text, and whether each is trained."""


@dataclass(repr=False)
class Findings:
    choices: list[str] = field(default_factory=list)
    """What was inferred, as flags that the user could have typed."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    train_rows: int | None = None
    eval_rows: int | None = None
    unused: list[str] = field(default_factory=list)
    """The fields that nothing reads, nested ones as a.b."""
    marked: list[Example] = field(default_factory=list)
    plan: dict[str, int] | None = None
    """What `memory` gives."""
    longest: tuple[int, int] | None = None
    """The tokens of the longest sequence and of its prompt, once a tokenizer has counted them."""
    flaw: str | None = None
    """Why the evaluation cannot show that a model is good, if so. The verdict repeats it."""
    overlaps_test: bool | None = None
    """Whether rows are left out of training for being in --test, once all of both have been compared."""
    pending: Callable[[], "Findings"] | None = None
    """Gives the examples where they need a tokenizer. That takes seconds, so it waits until they are looked at."""

    @property
    def examples(self) -> list[str]:
        """Return the first records as the model gets them, with the trained part in ⟦ and ⟧."""
        self._resolve()
        return ["".join(f"⟦{text}⟧" if trained else text for text, trained in pieces) for pieces in self.marked]

    @property
    def memory(self) -> dict[str, int] | None:
        """Return the bytes at training's peak: weights, optimizer, activations and total, and those available."""
        self._resolve()
        return self.plan

    def add(self, other: "Findings") -> None:
        """Take over what a later look found."""
        self.marked, self.plan, self.longest = (
            getattr(other, name) or getattr(self, name) for name in ("marked", "plan", "longest")
        )
        self.notes += other.notes
        self.warnings += other.warnings
        self.tables |= other.tables

    def add_unused(self, fields: Iterable[str]) -> None:
        self.unused = list(dict.fromkeys([*self.unused, *fields]))

    def _resolve(self) -> None:
        if self.pending:
            late, self.pending = self.pending(), None
            self.add(late)

    def _sentences(self) -> list[str]:
        self._resolve()
        chosen = [f"Chose {' '.join(self.choices)}"] if self.choices else []
        sizes = [f"{self.train_rows:,} rows to train on and {self.eval_rows:,} to evaluate."] if self.train_rows else []
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        return [*sizes, *chosen, *self.notes, *unused_notes(self.unused), *warnings]

    def __repr__(self) -> str:
        lines = self._sentences()
        lines += [f"\n{title}\n{table.to_string(index=False)}" for title, table in self.tables.items()]
        if self.marked:
            lines += [f"\n{EXAMPLES_TITLE}, with the trained part in ⟦ ⟧"]
            lines += [f"{number}. {text}".replace("\n", "\n   ") for number, text in enumerate(self.examples, 1)]
        return without_escapes("\n".join(lines))

    def _repr_html_(self) -> str:
        sentences = "".join(f"<li>{escape(sentence)}</li>" for sentence in self._sentences())
        parts = [f"<h4>{escape(title)}</h4>{table.to_html(index=False)}" for title, table in self.tables.items()]
        parts += [f"<h4>{EXAMPLES_TITLE}</h4>"] if self.marked else []
        for pieces in self.marked:
            shown = "".join(f"<mark>{escape(text)}</mark>" if trained else escape(text) for text, trained in pieces)
            parts.append(f'<pre style="white-space: pre-wrap; margin-bottom: 1em">{shown}</pre>')
        return f'<div class="tex2jax_ignore mathjax_ignore"><ul>{sentences}</ul>{"".join(parts)}</div>'

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A stored reward function may hold a report that has fewer fields."""
        vars(self).update(vars(Findings()) | state)


class Report(Findings):
    """What `--check` hands to the user, whose warnings include those of the memory plan whenever they are read."""

    @property
    def warnings(self) -> list[str]:
        self._resolve()
        return vars(self)["warnings"]

    @warnings.setter
    def warnings(self, warnings: list[str]) -> None:
        vars(self)["warnings"] = warnings


def show_kinds(findings: Findings, table: Table, hints: ReadHints) -> None:
    """Record what each column of the training data holds. Those that --types names must be among them."""
    for name in hints.types:
        find_column(table, name, "--types")
    names, head = list(table.frame.columns[:_MOST_COLUMNS]), table.as_written(table.written).iloc[:20]
    firsts = {name: "".join(printed(head[name][~is_missing(head[name])].iloc[:1])) for name in names}
    rows = [[name, table.kind(name).name, shortened(firsts[name], 40)] for name in names]
    findings.tables["Columns"] = pd.DataFrame(rows, columns=["column", "kind", "first value"])


def count_rows(findings: Findings, name: str, read: int, dropped: dict[str, pd.Index]) -> None:
    """Record how many rows of a source were read, and which were dropped for what reason."""
    lost = sum(map(len, dropped.values()))
    row = pd.DataFrame([{"data": name, "read": read, "dropped": lost, "kept": read - lost}])
    findings.tables["Rows"] = pd.concat([findings.tables.get("Rows"), row], ignore_index=True)
    for reason, index in dropped.items():
        if len(index):
            message = f"{name}: dropped {counted(len(index), 'row')} {reason} (index {listing(index)})."
            (findings.warnings if len(index) > read / 5 else findings.notes).append(message)


def count_dropped(findings: Findings, name: str, rows: int) -> None:
    """Add rows that a later step leaves out to what `count_rows` recorded of their source."""
    if (table := findings.tables.get("Rows")) is not None:
        is_its = (table["data"] == name) & ~table["data"].duplicated()
        table["dropped"] += rows * is_its
        table["kept"] -= rows * is_its


def histogram(values: np.ndarray, name: str, counted: str = "rows", bins: int = 10) -> pd.DataFrame:
    """Return counts over ranges, with the long tail in the last one."""
    whole = np.issubdtype(values.dtype, np.integer)
    low, high = values.min(), values.max()
    edges = np.linspace(low, np.quantile(values, 0.99), bins + 1)[:-1]
    edges = np.unique(edges.astype(int) if whole else edges)
    counts = np.bincount(np.searchsorted(edges, values, side="right") - 1, minlength=len(edges))
    ends = [*(edges[1:] - whole), high]
    ranges = [
        f"{start:.5g}" if start == end else f"{start:.5g} – {end:.5g}" for start, end in zip(edges, ends, strict=True)
    ]
    return pd.DataFrame({name: ranges, counted: counts})
