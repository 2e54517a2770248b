"""What a look at the data turned up. `--check` returns this, and the Data tab shows it."""

from dataclasses import dataclass, field
from html import escape

import pandas as pd

from nbtrain.core.errors import counted, listing
from nbtrain.core.text import without_escapes


@dataclass(repr=False)
class Findings:
    choices: list[str] = field(default_factory=list)
    """What was inferred, as flags that the user could have typed."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    train_rows: int | None = None
    eval_rows: int | None = None

    def _sentences(self) -> list[str]:
        chosen = [f"Chose {' '.join(self.choices)}"] if self.choices else []
        sizes = [f"{self.train_rows:,} rows to train on and {self.eval_rows:,} to evaluate."] if self.train_rows else []
        return [*sizes, *chosen, *self.notes, *(f"Warning: {warning}" for warning in self.warnings)]

    def __repr__(self) -> str:
        tables = [f"\n{title}\n{table.to_string(index=False)}" for title, table in self.tables.items()]
        return without_escapes("\n".join([*self._sentences(), *tables]))

    def _repr_html_(self) -> str:
        tables = [f"<h4>{escape(title)}</h4>{table.to_html(index=False)}" for title, table in self.tables.items()]
        sentences = "".join(f"<li>{escape(sentence)}</li>" for sentence in self._sentences())
        return f'<div class="tex2jax_ignore mathjax_ignore"><ul>{sentences}</ul>{"".join(tables)}</div>'


def warn_of_leak(
    findings: Findings, seen: pd.Index, rows: int, side: str = "evaluation", advice: str = "Remove them from one side."
) -> None:
    """`seen` are those of a side's `rows` whose inputs training has too."""
    if len(seen):
        message = (
            f"{len(seen):,} of {rows:,} {side} rows also occur in training (index {listing(seen)}), "
            f"which flatters the scores. {advice}"
        )
        (findings.warnings if len(seen) > rows / 20 else findings.notes).append(message)


def count_rows(findings: Findings, name: str, read: int, dropped: dict[str, pd.Index]) -> None:
    """Record how many rows of a source were read, and which were dropped for what reason."""
    lost = sum(map(len, dropped.values()))
    row = pd.DataFrame([{"data": name, "read": read, "dropped": lost, "kept": read - lost}])
    findings.tables["Rows"] = pd.concat([findings.tables.get("Rows"), row], ignore_index=True)
    for reason, index in dropped.items():
        if len(index):
            message = f"{name}: dropped {counted(len(index), 'row')} {reason} (index {listing(index)})."
            (findings.warnings if len(index) > read / 5 else findings.notes).append(message)
