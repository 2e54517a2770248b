"""Where a run stands, from a few reads of its log however long that is. The supervisor puts this in state.json."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.events import EventKind

_TAIL_BYTES, _PROBES, _PROBE_BYTES = 16_000, 24, 4000
_PROGRESS = ("phase", "done", "total", "unit", "seconds_left", "gpu_bytes")


def latest_progress(log: Path, stage: str | None) -> dict[str, Any]:
    """`progress` is the stage's latest, and `spark` a sample of the training loss of the last stage that has one."""
    try:
        with log.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            probes = [os.pread(file.fileno(), _PROBE_BYTES, size * number // _PROBES) for number in range(_PROBES)]
            end = os.pread(file.fileno(), _TAIL_BYTES, max(size - _TAIL_BYTES, 0))
    except OSError:
        return {}
    progress = [
        event
        for event in _events(end, b'"progress"')
        if event["kind"] == EventKind.PROGRESS and event["stage"] == stage
    ]
    found = [*(event for probe in probes for event in _events(probe, b'"train_')[:1]), *_events(end, b'"train_')[-1:]]
    losses = {
        (event["stage"], event["step"]): value
        for event in found
        for name, value in event.get("values", {}).items()
        if name in ("train_loss", "train_logloss") and value is not None
    }
    last_stage = next(reversed(losses), (None,))[0]
    return {
        "progress": {name: progress[-1].get(name) for name in _PROGRESS} if progress else {},
        "spark": [float(f"{losses[key]:.4g}") for key in sorted(losses) if key[0] == last_stage],
    }


def _events(content: bytes, mark: bytes) -> list[dict[str, Any]]:
    events = []
    for line in content.split(b"\n"):
        if mark in line and line.startswith(b'{"kind"'):
            with suppress(ValueError):
                events.append(json.loads(line))
    return events
