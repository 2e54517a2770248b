"""Pair the subtitles of two SRT files by when they are shown."""

import re
from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.errors import InputError
from nbtrain.data.encodings import open_text

_TIME = r"(\d+):(\d\d):(\d\d)[,.](\d{1,3})"
_CUE = re.compile(rf"^{_TIME} *--> *{_TIME}.*\n((?:.*\S.*\n?)*)", re.MULTILINE)
_STYLE = re.compile(r"</?(?:[biu]|font[^>]*)>|\{\\[^}]*\}")
_LEAST_OVERLAP = 0.6


@dataclass(frozen=True, order=True)
class Cue:
    start: float
    end: float
    text: str


def cues(path: Path, encoding: str | None) -> list[Cue]:
    with open_text(path, encoding, newline=None) as file:
        found = _CUE.findall(file.read())
    return [Cue(_seconds(*cue[:4]), _seconds(*cue[4:8]), " ".join(_STYLE.sub("", cue[8]).split())) for cue in found]


def paired(first: Path, second: Path, encoding: str | None) -> list[tuple[str, str]]:
    """A subtitle that none in the other file coincides with gets an empty side, and so is dropped and counted."""
    ours, theirs = (sorted(cues(path, encoding), reverse=True) for path in (first, second))
    pairs: list[tuple[str, str]] = []
    while ours and theirs:
        one, other = ours[-1], theirs[-1]
        shared = min(one.end, other.end) - max(one.start, other.start)
        if shared >= _LEAST_OVERLAP * (max(one.end, other.end) - min(one.start, other.start)):
            pairs.append((ours.pop().text, theirs.pop().text))
        else:
            pairs.append((ours.pop().text, "") if one.end < other.end else ("", theirs.pop().text))
    pairs += [*((cue.text, "") for cue in ours), *(("", cue.text) for cue in theirs)]
    if sum(map(all, pairs)) <= len(pairs) / 3:
        raise InputError(
            f"Few subtitles of {first} and {second} are shown at the same times. Give files of one release."
        )
    return pairs


def _seconds(hours: str, minutes: str, seconds: str, fraction: str) -> float:
    return int(hours) * 3600 + int(minutes) * 60 + float(f"{seconds}.{fraction}")
