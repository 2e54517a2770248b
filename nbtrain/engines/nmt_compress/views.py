"""What the panel shows of a translator."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from nbtrain.data.languages import HAN
from nbtrain.data.split import sample_positions
from nbtrain.engines.nmt_compress.compress import compact
from nbtrain.engines.nmt_compress.data import sides
from nbtrain.engines.nmt_compress.translator import Translator
from nbtrain.training.context import Context
from nbtrain.training.reporter import Reporter, panel_table, project
from nbtrain.training.tokens import Rows

MOST_WORDS, _RELATED = 1000, 5
_SAMPLES, _CHANGES, _ATTENTION_EXAMPLES, _COUNTED_ROWS = 8, 15, 2, 50_000
_WORD = re.compile(rf"[{HAN}]|[^\W{HAN}]+|\s+|.")


def neighbours(queries: torch.Tensor, table: torch.Tensor, own_rows: torch.Tensor, count: int) -> torch.Tensor:
    """Return the nearest rows by cosine, leaving out each query's own row."""
    lengths, found = table.norm(dim=1).clamp(min=1e-12), []
    for part, own in zip(queries.split(256), own_rows.split(256), strict=True):
        likeness = (part @ table.T / lengths).scatter_(1, own[:, None], -torch.inf)
        found.append(likeness.topk(min(count, len(table) - 1)).indices)
    return torch.cat(found)


def report_word_map(
    report: Reporter,
    step: int,
    words: list[str],
    vectors: torch.Tensor,
    codes: torch.Tensor | None,
    previous: Any,
    colours: dict[str, Any],
) -> Any:
    related = {"Neighbours": neighbours(vectors, vectors, torch.arange(len(words)), _RELATED).tolist()}
    if codes is not None:
        shared = sum((column[:, None] == column).short() for column in codes.T)
        most = torch.as_tensor(shared).fill_diagonal_(-1).topk(min(_RELATED, len(words) - 1)).indices
        related["Share most codes"] = most.tolist()
    places = project(functional.normalize(vectors).numpy(), previous and np.array(previous))
    report.embeddings(step, report.document({"texts": words, "related": related, **colours}), places)
    return places.round(2).tolist()


def piece_counts(rows: Rows, vocabulary: int) -> np.ndarray:
    chosen = sample_positions(len(rows.lengths), _COUNTED_ROWS, 0)
    return np.bincount(np.concatenate([rows.row(row) for row in chosen]), minlength=vocabulary)[:vocabulary]


def differences(before: str, after: str) -> tuple[list[list[Any]], list[list[Any]]]:
    """Return both texts as pieces, with the words that the other lacks marked."""
    old, new = _WORD.findall(before), _WORD.findall(after)
    edits = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return (
        [["".join(old[start:end]), kind != "equal"] for kind, start, end, _, _ in edits if end > start],
        [["".join(new[start:end]), kind != "equal"] for kind, _, _, start, end in edits if end > start],
    )


class Views:
    def __init__(self, held: pd.DataFrame, context: Context) -> None:
        self._sources, self._references = sides(held)
        self._report = context.report

    def translations(
        self, step: int, translator: Translator, sources: list[list[int]], outputs: list[list[int]], texts: list[str]
    ) -> None:
        rows = sample_positions(len(texts), _SAMPLES, 0)
        table = pd.DataFrame({"source": self._sources, "translation": texts, "reference": self._references})
        self._report.samples(step, [panel_table("Translations", table.iloc[rows])])
        fitting = np.argsort([abs(len(source) - 14) for source in sources], kind="stable")[:_ATTENTION_EXAMPLES]
        self._report.attention(step, [translator.attention(sources[row], outputs[row]) for row in fitting])

    def changes(self, step: int, name: str, base: Sequence[str], ours: Sequence[str]) -> None:
        changed = np.flatnonzero([old != new for old, new in zip(base, ours, strict=True)])
        rows = [
            [self._sources[row], *differences(base[row], ours[row]), self._references[row]]
            for row in changed[sample_positions(len(changed), _CHANGES, 0)]
        ]
        title = f"{name} changes {len(changed):,} of {len(base):,} translations"
        self._report.samples(
            step, [panel_table(title, pd.DataFrame(rows, columns=["source", "base", name, "reference"]))]
        )

    @torch.no_grad()
    def vocabulary(self, step: int, translator: Translator, train: tuple[Rows, Rows], previous: Any) -> Any:
        """Show the commonest pieces, coloured by language. Returns their places, to turn the next map by."""
        layer = compact.input_table(translator.model)
        source, target = (piece_counts(side, layer.num_embeddings) for side in train)
        ids = np.argsort(-(source + target), kind="stable")[: min(MOST_WORDS, np.count_nonzero(source + target))]
        share = source[ids] / (source + target)[ids]
        words = [
            piece[1:] if len(piece) > 1 and piece[0] == "▁" else f"‑{piece}"
            for piece in translator.tokenizer.convert_ids_to_tokens(ids.tolist())
        ]
        chosen = torch.from_numpy(ids).to(translator.model.device)
        return report_word_map(
            self._report,
            step,
            words,
            layer(chosen).float().cpu(),
            layer.codes(chosen).cpu() if hasattr(layer, "codes") else None,
            previous,
            {
                "classes": [translator.spec.src, translator.spec.tgt, "both"],
                "values": np.where(share > 0.9, 0, np.where(share < 0.1, 1, 2)),
            },
        )
