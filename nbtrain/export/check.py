"""Run an export in its own runtime beside the model that it came from.

The models take turns in one server, so that a large one is never in memory twice. The run answers in float32
on any device, since greedy replies in two precisions soon part, whatever was exported.
"""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.core.text import figure, shortened
from nbtrain.export.exporter import Exporter, Trial
from nbtrain.export.formats.gguf_runtimes import PROGRAMS, installed_runtimes
from nbtrain.export.usage import Usage

if TYPE_CHECKING:
    from nbtrain.kernels_support.serving.model_client import ServedModel

_SHARE_OF_SPREAD, _LEAST_COSINE = 0.02, 0.999
Result = dict[str, Any]
"""As JSON: the `runtime`, and why it was `skipped`, how it `failed`, or its figures."""


@dataclass(frozen=True)
class Agreement:
    same: list[bool]
    measure: str
    """How near the answers are, where they are numbers."""
    example: str
    """Of a difference. It may quote the user's data, so it is never saved."""


def compare(ours: list[Any], theirs: list[Any]) -> Agreement:
    """Numbers agree within 2% of their spread, and vectors at a cosine of 0.999. All else must be equal."""
    measure = ""
    if all(isinstance(answer, float) for answer in ours):
        gaps = np.abs(np.array(ours) - np.array(theirs, dtype=float))
        same = (gaps <= max(_SHARE_OF_SPREAD * np.std(ours), 1e-4 * np.abs(ours).max())).tolist()
        measure = f"largest difference {gaps.max():.2g}"
    elif all(isinstance(answer, np.ndarray) for answer in ours):
        cosines = [_cosine(first, np.asarray(second, dtype=float)) for first, second in zip(ours, theirs, strict=True)]
        same, measure = [cosine >= _LEAST_COSINE for cosine in cosines], f"lowest cosine {min(cosines):.4f}"
    else:
        same = [bool(first == second) for first, second in zip(ours, theirs, strict=True)]
    if all(same) or isinstance(ours[row := same.index(False)], np.ndarray):
        return Agreement(same, measure, "")
    return Agreement(same, measure, f"For one, the run gives {_shown(ours[row])} and the export {_shown(theirs[row])}.")


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    if np.array_equal(first, second):
        return 1.0
    cosine = float(first @ second / max(float(np.linalg.norm(first) * np.linalg.norm(second)), 1e-30))
    return cosine if math.isfinite(cosine) else 0.0


def _shown(answer: Any) -> str:
    return figure(answer) if isinstance(answer, float) else shortened(repr(answer), 120)


@dataclass
class Reference:
    """What the run itself answers."""

    trial: Trial
    answers: list[Any]
    metrics: dict[str, Any]


@dataclass
class Skipped:
    """Why there is nothing to compare an export with."""

    reason: str
    detail: str = ""


def ask_the_run(
    exporter: Exporter, model: "ServedModel", rows: pd.DataFrame, most: int | None, format: str
) -> Reference | Skipped:
    if format == "gguf" and not installed_runtimes():
        return Skipped(f"neither {' nor '.join(PROGRAMS.values())} is on PATH")
    try:
        trial = exporter.trial(rows, most, format)
        if not trial.inputs:
            return Skipped("there are no evaluation rows to try it on", "Give some as check_data.")
        answers = exporter.ask(model.call, [*trial.inputs, *trial.overlong], trial.decoding, format)
    except Exception as error:  # A check must never cost the user the export.
        return Skipped("the run itself could not answer", _said(error))
    metrics = {}
    with suppress(InputError, RunFailed):  # Some rows have no metric, such as prompts without replies.
        metrics = {} if trial.labelled is None else exporter.metrics(model.call, trial.labelled)
    return Reference(trial, answers, metrics)


def check_export(
    exporter: Exporter, model: "ServedModel", folder: Path, usage: Usage, format: str, reference: Reference | Skipped
) -> list[Result]:
    if isinstance(reference, Skipped):
        return [{"skipped": reference.reason, "example": reference.detail}]
    results = []
    for runtime in installed_runtimes() if format == "gguf" else [usage.runtime]:
        exported = replace(model, model=str(folder), settings={**model.settings, "runtime": runtime}, step=None)
        try:
            answers, seconds = _answers(exporter, exported, usage, format, reference.trial)
            rows, metrics = reference.trial.labelled, {}
            if rows is not None and _can_score(runtime, reference.metrics):
                metrics = exporter.metrics(exported.call, rows)
            results.append({"runtime": runtime} | _figures(reference, answers, seconds, metrics))
        except Exception as error:
            results.append({"runtime": runtime, "failed": True, "example": _said(error)})
        finally:
            model.call("unload")
    return results


def _answers(
    exporter: Exporter, exported: "ServedModel", usage: Usage, format: str, trial: Trial
) -> tuple[list[Any], float]:
    if usage.is_standalone:
        arguments = (usage.code, exported.model, trial.inputs, trial.overlong, trial.decoding, format)
        answers, seconds = exported.call("function", "nbtrain.export.usage:run_code", *arguments)
        return answers, seconds
    exporter.ask(exported.call, trial.inputs[:1], trial.decoding, format)
    began = time.perf_counter()
    return exporter.ask(exported.call, trial.inputs, trial.decoding, format), time.perf_counter() - began


def _can_score(runtime: str, metrics: Mapping[str, Any]) -> bool:
    """Of the GGUF runtimes, only llama.cpp gives a metric, and that is the perplexity."""
    return runtime == "llama.cpp" and "perplexity" in metrics if runtime in PROGRAMS else bool(metrics)


def _said(error: Exception) -> str:
    return str(error) if isinstance(error, InputError | RunFailed) else repr(error)


def _figures(reference: Reference, answers: list[Any], seconds: float, metrics: Mapping[str, Any]) -> Result:
    rows, agreement = len(reference.trial.inputs), compare(reference.answers, answers)
    result: Result = {"rows": rows, "same": sum(agreement.same[:rows]), "rows_per_second": rows / seconds}
    result |= {"measure": agreement.measure, "example": agreement.example}
    if reference.trial.overlong:
        result["overlong_same"] = all(agreement.same[rows:])
    for name, value in metrics.items():
        if isinstance(value, float) and math.isfinite(value) and name in reference.metrics:
            return result | {"metric": name, "export": value, "run": reference.metrics[name]}
    return result


def differs(result: Result) -> bool:
    """The metric comes from the files as `open_model` reads them, so it may differ where the answers do not."""
    if "rows" not in result:
        return "failed" in result
    is_exact = result.get("metric") not in (None, "reward")  # A reward is of sampled replies.
    has_moved = is_exact and not math.isclose(result["export"], result["run"], rel_tol=0.01, abs_tol=1e-4)
    return result["same"] < result["rows"] or not result.get("overlong_same", True) or has_moved


def described(result: Result) -> str:
    if "skipped" in result:
        return f"Not checked: {result['skipped']}."
    if "failed" in result:
        return f"It failed in {result['runtime']}."
    measure = f" ({result['measure']})" if result["measure"] else ""
    text = f"In {result['runtime']}, {result['same']:,} of {result['rows']:,} answers are the run's{measure}"
    if "overlong_same" in result:
        which = "the same" if result["overlong_same"] else "another"
        text += f". A text longer than the model takes gets {which} answer"
    if "metric" in result:
        text += f". On those rows its {result['metric']} is {figure(result['export'])}"
        text += f", and the run's {figure(result['run'])}" + ", but it trained on them" * result.get(
            "trained_on", False
        )
    speed = result["rows_per_second"]
    return f"{text}. It answers {f'{speed:,.0f}' if speed >= 10 else f'{speed:.2g}'} rows a second here."
