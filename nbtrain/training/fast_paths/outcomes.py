"""What became of each fast path on this user's devices, and the mark that tells which one ended a worker.

This imports no framework, since supervisors and `nbtrain doctor` read it too.
"""

import dataclasses
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from nbtrain.core.files import read_json, state_folder, write_json

_CRASHED = "it ended its process"


@dataclasses.dataclass(frozen=True)
class Outcome:
    device: str
    model: str
    path: str
    failure: str | None = None
    before: float = 0.0
    """The seconds of a forward and backward pass without the path."""
    after: float = 0.0
    start: float = 0.0
    """The seconds that it takes to start. For `graphs`, that is paid for each shape."""

    @property
    def gain(self) -> float:
        return self.before / self.after

    def in_words(self) -> str:
        if self.failure:
            return self.failure
        return (
            f"{self.gain:.2f} times as fast, at {self.after * 1000:,.1f} ms a pass, after {self.start:.1f} s to start"
        )


def remember(key: str, outcome: Outcome) -> None:
    with suppress(OSError):  # Without a home to write to, each run measures for itself.
        _folder().mkdir(parents=True, exist_ok=True)
        write_json(_folder() / f"{key}.json", dataclasses.asdict(outcome))


def remembered(key: str) -> Outcome | None:
    try:
        return Outcome(**read_json(_folder() / f"{key}.json"))
    except (OSError, TypeError, ValueError):
        return None


def table() -> list[str]:
    """Return the lines that show every outcome, by device and model."""
    found = filter(None, (remembered(file.stem) for file in _folder().glob("*.json")))
    lines, last = [], ""
    for outcome in sorted(found, key=lambda one: (one.device, one.model, one.path)):
        if (heading := f"  {outcome.model}, on {outcome.device}") != last:
            lines.append(last := heading)
        lines.append(f"    {outcome.path:<10}  {outcome.in_words()}")
    if not lines:
        return ["No fast path has been timed yet. A run that is long enough does so before its first step."]
    return [f"Fast paths, as runs have timed them. Delete {_folder()} to have them timed again.", *lines]


def _folder() -> Path:
    return state_folder() / "fast-paths"


class Spoiled(BaseException):
    """A fast path raised on a GPU, which may have left this process unable to use it. No handler may go on."""


@contextmanager
def attempt(stage: Path, rank: int, path: str, key: str) -> Iterator[None]:
    """Leave a mark while a path is tried. If the process ends before that does, its supervisor finds the mark."""
    file, mark = _attempt_file(stage, rank), {"path": path, "key": key, "failure": _CRASHED}
    write_json(file, mark, durable=False)
    is_spoiled = False
    try:
        yield
    except Spoiled as error:
        is_spoiled = True
        write_json(file, mark | {"failure": str(error)}, durable=False)
        raise
    finally:
        if not is_spoiled:
            file.unlink(missing_ok=True)


def forget_attempts(stage: Path) -> None:
    for file in stage.glob(_attempt_file(stage, "*").name):
        file.unlink()


def blame_attempt(stage: Path, codes: Mapping[int, int]) -> bool:
    """Return whether a rank that failed with these codes was trying a path, which the next worker will leave out."""
    for rank, code in codes.items():
        mark = read_json(_attempt_file(stage, rank))
        if mark and not blamed(stage, mark["path"], mark["key"]):
            # A kill comes from outside, for instance when other programs have taken the memory.
            write_json(_blame_file(stage, mark["path"]), mark | {"is_lasting": code != -signal.SIGKILL})
            return True
    return False


def blamed(stage: Path, path: str, key: str) -> tuple[str, bool] | None:
    """Return how this path ended one of the stage's workers, if it has, and whether that holds for other runs."""
    mark = read_json(_blame_file(stage, path), {})
    return (mark["failure"], mark["is_lasting"]) if mark.get("key") == key else None


def _attempt_file(stage: Path, rank: int | str) -> Path:
    return stage / f"attempt-{rank}.json"


def _blame_file(stage: Path, path: str) -> Path:
    return stage / f"failed-{path}.json"
