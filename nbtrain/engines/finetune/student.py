"""A classifier that learns a larger one's probabilities, on the labelled rows and on any others."""

import io
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.core.files import write_bytes
from nbtrain.data import snapshots
from nbtrain.data.copies import recurring
from nbtrain.data.findings import Findings
from nbtrain.data.labels import UNKNOWN
from nbtrain.data.split import HELD_OUT, sample_positions
from nbtrain.data.values import is_blank
from nbtrain.engines.finetune.data import Prepared, read_labelled
from nbtrain.engines.finetune.heads.base import Examples
from nbtrain.engines.finetune.heads.whole_text import ClassifyHead
from nbtrain.engines.finetune.model import open_head
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.tasks import saved_task
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Metrics, Tally
from nbtrain.training.layout import Batch
from nbtrain.training.options import Borrowed
from nbtrain.training.ranks import torch_device
from nbtrain.training.review import REVIEWED_ROWS

_FILE = "teacher.npy"
_TEMPERATURE = 2.0
_CHUNK_ROWS, _COMPARED_ROWS = 2000, 500


class StudentHead(ClassifyHead):
    _taught: np.ndarray
    """The teacher's probabilities for each training row."""
    _unseen: pd.DataFrame
    """Unlabelled rows that are kept out of training, on which the two are compared."""

    def training_examples(
        self, split: Prepared | None, is_held: bool, options: FinetuneOptions, context: Context, findings: Findings
    ) -> tuple[Examples, Examples]:
        assert split
        pool = self._unlabelled(split, options, findings)
        is_unseen = np.isin(np.arange(len(pool)), sample_positions(len(pool), min(len(pool) // 10, _COMPARED_ROWS), 0))
        self._unseen = pool[is_unseen]
        rows = pd.concat([split.train[self.task.text], pool[~is_unseen]], ignore_index=True)
        if not (path := context.folder / _FILE).exists():
            np.save(saved := io.BytesIO(), self._probabilities(_teacher(options, context), rows, context))
            write_bytes(path, saved.getvalue())
        self._taught = np.load(path)
        given = self.targets(split.train)
        self._taught[: len(given)] = (self._taught[: len(given)] + self.target_matrix(given)) / 2
        rows[self.task.label] = self.task.labels.take(np.concatenate([given, self._taught[len(given) :].argmax(1)]))
        if seen := self._seen_by_teacher(split.eval, options):
            findings.flaw = (
                f"The teacher trained on {counted(seen, 'evaluation row')}, which flatters this figure. "
                "For a true one, give --eval data that it has not seen."
            )
        return super().training_examples(replace(split, train=rows), is_held, options, context, findings)

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        batch, weight = super().batch(examples, rows, salt)
        return batch | {"taught": torch.from_numpy(self._taught[rows]).flatten()}, weight

    def losses(self, logits: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Both sides are softened, so that the teacher's second and third choices are learned too."""
        taught = (batch["taught"].view_as(logits).clamp(min=1e-12).log() / _TEMPERATURE).softmax(-1)
        return _TEMPERATURE**2 * torch.nn.functional.cross_entropy(logits / _TEMPERATURE, taught, reduction="none")

    def against_teacher(
        self, held: Examples, tally: Tally, model: Path, options: FinetuneOptions, context: Context
    ) -> Metrics:
        """Return the speed that the finished `model` has gained, and the accuracy that it has lost."""
        context.report.progress("Comparing with the teacher")
        teacher = _teacher(options, context)
        student = open_head(str(model), torch_device(context.device), options.trust_remote_code)
        assert isinstance(student, ClassifyHead)
        rows = self._unseen if len(self._unseen) > len(held.frame) else held.frame[:_COMPARED_ROWS]
        (theirs, slow), (ours, fast) = (self._timed(head, rows, context) for head in (teacher, student))
        metrics = {"speedup": slow / fast}
        if not self._seen_by_teacher(held.frame, options):
            right = self._probabilities(teacher, held.frame, context).argmax(1) == tally["truth"]
            lost = right.mean() - np.mean(tally["predicted"] == tally["truth"])
            return metrics | {"teacher_accuracy": float(right.mean()), "points_lost": float(100 * lost)}
        return metrics | ({"agreement": float(np.mean(theirs == ours))} if rows is self._unseen else {})

    def _timed(self, head: ClassifyHead, rows: pd.DataFrame, context: Context) -> tuple[np.ndarray, float]:
        seconds = []
        for _ in range(2):  # The first call warms up.
            began = time.perf_counter()
            answers = self._probabilities(head, rows, context).argmax(1)
            seconds.append(time.perf_counter() - began)
        return answers, min(seconds)

    def _probabilities(self, head: ClassifyHead, rows: pd.DataFrame, context: Context) -> np.ndarray:
        """Return a classifier's probabilities of this task's classes."""
        if len(head.task.text) > len(self.task.text):
            raise InputError("--teacher classifies pairs of texts. Name both columns, as in --text a,b.")
        columns = head.task.labels.ids(pd.Series(self.task.classes, dtype=object))
        if lacking := [name for name, column in zip(self.task.labels.names, columns, strict=True) if column == UNKNOWN]:
            raise InputError(
                f"--teacher does not know the labels {listing(lacking)}. It has {listing(head.task.labels.names)}."
            )
        head.task, parts = replace(head.task, text=self.task.text), []
        for start in range(0, len(rows), _CHUNK_ROWS):
            context.report.progress("Asking the teacher", done=start, total=len(rows), unit="rows")
            parts.append(head.tally_of(rows[start : start + _CHUNK_ROWS])["probabilities"][:, columns])
        probabilities = np.concatenate(parts)
        return np.asarray(probabilities / probabilities.sum(1, keepdims=True), dtype=np.float32)

    def _unlabelled(self, split: Prepared, options: FinetuneOptions, findings: Findings) -> pd.DataFrame:
        """Return the texts of --unlabelled that are neither labelled, evaluated nor tested."""
        task = self.task
        if not options.unlabelled:
            return split.train[task.text][:0]
        pool = task.read_inputs(options.unlabelled, options.read_hints)[0][task.text]
        pool = pool[~np.any([is_blank(pool[name]) for name in task.text], axis=0)]
        tested = [read_labelled(options.test, task, options.read_hints, Findings())] if options.test else []
        known = [text for rows in (split.train, split.eval, *tested) for text in task.inputs_of(rows)]
        if (is_known := recurring(task.inputs_of(pool), known)).any():
            left = counted(int(is_known.sum()), "row")
            findings.notes.append(f"{options.unlabelled.name}: left {left} out, since the labelled data has them too.")
        return pool[~is_known]

    def _seen_by_teacher(self, held: pd.DataFrame, options: FinetuneOptions) -> int:
        """Count the evaluation rows that the teacher trained on, as far as its run is there to ask."""
        if not isinstance(options.teacher, Borrowed):
            return 0
        stage = options.teacher.run / "stages" / "train"
        if not (stage / REVIEWED_ROWS).exists() or not (task := saved_task(Path(options.teacher))):
            return 0
        rows = snapshots.load(stage / REVIEWED_ROWS)
        rows = rows[rows[HELD_OUT].eq(False).fillna(False)] if HELD_OUT in rows else rows[~is_blank(rows[task.label])]
        return int(recurring(self.task.inputs_of(held), task.inputs_of(rows)).sum())


def _teacher(options: FinetuneOptions, context: Context) -> ClassifyHead:
    head = open_head(str(options.teacher), torch_device(context.device), options.trust_remote_code)
    if not isinstance(head, ClassifyHead):
        raise InputError(f"--teacher must be a classifier, and this one does {head.task.name}.")
    return head


def trade_of(metrics: dict[str, Any]) -> str:
    """Say what a student has gained and lost. Any other model has no such figures."""
    if "speedup" not in metrics:
        return ""
    speed = f"It answers {metrics['speedup']:.1f} times as fast as its teacher"
    if "points_lost" in metrics:
        lost = metrics["points_lost"]
        return f"{speed}, and {'loses' if lost >= 0 else 'gains'} {abs(lost):.1f} points"
    if "agreement" in metrics:
        share = metrics["agreement"]
        return f"{speed}. They agree on {share:.1%} of new rows, so it loses at most {100 * (1 - share):.1f} points"
    return speed
