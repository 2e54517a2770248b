"""What people said of pairs of replies in a chat. Each mark is on disk as soon as it is made."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.files import digest, locked, write_bytes
from nbtrain.kernels_support.store import catalog
from nbtrain.models.chat import alternating

MARKS = "marks.jsonl"
_IS_GOOD = {"first": (True, False), "second": (False, True), "both bad": (False, False), "tie": ()}


def marks_without_run(model: str) -> Path:
    """For a chat with an export or a hub model."""
    return catalog.runs_root() / f"marks-{Path(model).name}-{digest(model)[:6]}.jsonl"


class Marks:
    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, mark: Mapping[str, Any]) -> None:
        """`mark` has an `id`, the `turns` so far, two `replies` and a `verdict`."""
        kept = {name: mark[name] for name in ("id", "turns", "replies", "verdict")} | {"time": round(time.time())}
        with self._changing() as lines:
            lines.append(json.dumps(kept).encode())

    def remove(self, mark_id: str) -> None:
        with self._changing() as lines:
            lines[:] = [line for line in lines if not line.startswith(json.dumps({"id": mark_id})[:-1].encode())]

    def __len__(self) -> int:
        return len(self._lines())

    def table(self) -> pd.DataFrame:
        rows = []
        for number, line in enumerate(self._lines(), 1):
            try:
                mark = json.loads(line)
                turns, (first, second) = mark["turns"], mark["replies"]
                _IS_GOOD[mark["verdict"]]
            except (ValueError, KeyError, TypeError):
                raise InputError(f"Line {number} of {self.path} is damaged. Mend it or delete it.") from None
            rows.append([alternating(turns) if len(turns) > 1 else turns[0], first, second, mark["verdict"]])
        return pd.DataFrame(rows, columns=["prompt", "first", "second", "verdict"])

    def preferences(self) -> pd.DataFrame:
        rows = [
            [prompt, first, second] if verdict == "first" else [prompt, second, first]
            for prompt, first, second, verdict in self.table().itertuples(index=False)
            if verdict in ("first", "second")
        ]
        return pd.DataFrame(rows, columns=["prompt", "chosen", "rejected"])

    def ratings(self) -> pd.DataFrame:
        rows = [
            [prompt, reply, is_good]
            for prompt, *replies, verdict in self.table().itertuples(index=False)
            for reply, is_good in zip(replies, _IS_GOOD[verdict], strict=False)
        ]
        return pd.DataFrame(rows, columns=["prompt", "completion", "label"])

    def _lines(self) -> list[bytes]:
        return [line for line in self.path.read_bytes().splitlines() if line.strip()] if self.path.exists() else []

    @contextmanager
    def _changing(self) -> Iterator[list[bytes]]:
        """Two kernels may chat with one run, and a kill must not tear a line."""
        try:
            self.path.parent.mkdir(exist_ok=True)
            with locked(self.path.with_name(".marks.lock")):
                yield (lines := self._lines())
                write_bytes(self.path, b"".join(line + b"\n" for line in lines))
        except OSError as error:
            raise InputError(
                f"The mark was not saved, since {self.path} cannot be written: {error.strerror}."
            ) from None
