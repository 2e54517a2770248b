"""Wait for a run. A terminal gets a progress bar; a notebook has its panel."""

import shutil
import sys
import time

from tqdm import tqdm

from nbtrain.api import notebook
from nbtrain.core.text import duration, figure, without_escapes
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.widgets.view_model import RunView

_POLL_SECONDS = 0.1


def wait_until_ended(folder: RunFolder, timeout: float | None) -> None:
    deadline = None if timeout is None else time.monotonic() + timeout
    bar = (
        _Bar(folder)
        if not notebook.is_present() and sys.stderr.isatty() and folder.state()["status"] in ACTIVE
        else None
    )
    try:
        # The supervisor lets go of its lock only once every worker is gone.
        while folder.is_alive():
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError(
                    f"{folder.record()['name']} is still {folder.state()['status']} after {timeout:g} s. It goes on."
                )
            if bar:
                bar.update()
            time.sleep(_POLL_SECONDS)
    finally:
        if bar:
            bar.close()
        if panels := sys.modules.get("nbtrain.widgets.following"):
            panels.catch_up(folder)


class _Bar:
    def __init__(self, folder: RunFolder) -> None:
        self._view = RunView(folder)
        columns, lines = shutil.get_terminal_size()
        self._bar = tqdm(total=1, bar_format="{percentage:3.0f}%|{bar:12}| {desc}", ncols=columns - 1, nrows=lines)
        self._warned: set[str] = set()

    def update(self) -> None:
        self._view.refresh()
        header = self._view.header()
        for warning in header["warnings"]:
            if warning not in self._warned:
                self._warned.add(warning)
                self._bar.write(f"Warning: {without_escapes(warning)}", file=sys.stderr)
        parts = [header["name"], header["phase"] or header["status"]]
        if header["total"]:
            parts.append(f"{header['done']:,}/{header['total']:,}")
        if header["seconds_left"]:
            parts.append(f"{duration(header['seconds_left'])} left")
        parts += [f"{name} {figure(value)}" for name, value in header["latest"].items()]
        self._bar.n = header["fraction"]
        self._bar.set_description_str(without_escapes("  ".join(parts)))

    def close(self) -> None:
        self.update()
        self._bar.close()
