"""Figures and messages as people read them."""

import re
import sys
from contextlib import suppress

# U+009B is a terminal's ESC [ in one character, and its neighbours are controls too.
_ESCAPES = re.compile(r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def figure(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.01 <= abs(value) < 10 else f"{value:.4g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def size_text(size: float) -> str:
    power = next((power for power in (4, 3, 2) if size >= 1000**power), 1)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B"


def shortened(text: str, most: int = 300) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def without_escapes(text: str) -> str:
    """Drop terminal control codes, which could otherwise redraw the screen."""
    return _ESCAPES.sub("", text)


def say(message: str) -> None:
    """Tell the user something. A notebook paints stderr red, while a script's stdout is its own."""
    ipython = sys.modules.get("IPython")
    stream = sys.stdout if ipython and ipython.get_ipython() else sys.stderr
    with suppress(BrokenPipeError):  # That nobody listens is no reason to leave the work half done.
        print(without_escapes(message), file=stream, flush=True)
