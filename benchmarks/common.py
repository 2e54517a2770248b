"""What the benchmarks share. Each is a script whose arguments name the cases to run; none runs them all."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.api.functions import checked
from nbtrain.core.files import read_json
from nbtrain.core.options import convert_given, declared
from nbtrain.core.text import figure
from nbtrain.engines.registry import get_engine
from nbtrain.training.context import RESOLVED_OPTIONS, Context

DATA = Path(os.environ.get("NBTRAIN_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data").resolve()

TURNS = int(os.environ.get("TURNS", "3"))


@dataclass(frozen=True)
class Figure:
    name: str
    value: str
    target: str = ""
    met: bool = True


_figures: list[Figure] = []


def report(name: str, value: float, *, least: float | None = None, most: float | None = None) -> None:
    """Print a figure beside its target."""
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {figure(least)}" if least is not None else f"at most {figure(most)}" if most is not None else ""
    _add(Figure(name, figure(value), target, met))


def report_text(name: str, text: str) -> None:
    """For a setting, or for several figures that are read together."""
    _add(Figure(name, text))


def _add(one: Figure) -> None:
    _figures.append(one)
    verdict = f"  ({one.target}: {'met' if one.met else 'MISSED'})" if one.target else ""
    print(f"  {one.name}: {one.value}{verdict}", flush=True)


def report_ratio(name: str, above: Sequence[float], below: Sequence[float], **target: float) -> None:
    """The median ratio of measurements that took turns, and their range."""
    ratios = [first / second for first, second in zip(above, below, strict=True)]
    report(
        f"{name} ({min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} turns)", statistics.median(ratios), **target
    )


@dataclass
class Trained:
    metrics: dict[str, Any]
    options: dict[str, Any]
    outcome: str | None
    evaluate: Callable[[Any], dict[str, Any]]


def train_here(engine_name: str, folder: Path, **given: Any) -> Trained:
    """Train in this process, for the cases whose hundreds of small runs would mostly measure starting a worker."""
    engine, metrics, events = get_engine(engine_name), {}, list[Any]()
    options, _ = checked(engine, convert_given(declared(engine.options), given), thorough=False)
    for stage in engine.stages(options):
        metrics |= engine.run(stage, options, Context(folder / stage.name, sink=events.append))

    def evaluate(data: Any) -> dict[str, Any]:
        return engine.predictor(str(folder / "train/models/model"), "cpu", {}).evaluate(engine.labelled(data))

    settled = vars(options) | read_json(folder / "train" / RESOLVED_OPTIONS, {})
    return Trained(metrics, settled, next(event["outcome"] for event in events if event["kind"] == "verdict"), evaluate)


def main(*cases: Callable[[], None]) -> None:
    by_name = {case.__name__: case for case in cases}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"There is no case {', '.join(unknown)}. Choose from {', '.join(by_name)}.")
    if not DATA.is_dir():
        sys.exit(f"The data sets are not in {DATA}. docs/performance.md lists them; pass their folder as DATA=.")
    with tempfile.TemporaryDirectory() as scratch:
        Path(os.environ.setdefault("NBTRAIN_DIR", scratch)).mkdir(exist_ok=True)  # Set it to keep the runs.
        for name in sys.argv[1:] or by_name:
            print(name, flush=True)
            began = time.monotonic()
            by_name[name]()
            print(f"  The case took {time.monotonic() - began:,.0f} seconds.", flush=True)
    misses = [one.name for one in _figures if not one.met]
    sys.exit(f"Missed: {', '.join(misses)}" if misses else 0)
