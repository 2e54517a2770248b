"""What the API does differently in a notebook: showing, waiting, and asking Colab for its secrets."""

import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nbtrain.core.text import duration, figure, without_escapes
from nbtrain.kernels_support.execution.remote import copies
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.widgets.view_model import RunView

_may_ask = True
_POLL_SECONDS = 0.1


def is_present() -> bool:
    return hasattr(_shell(), "kernel")


def show(thing: Any) -> None:
    from IPython.display import display

    display(thing)


def origin() -> dict[str, str]:
    """Return the notebook and the cell that are running, as far as the front end tells the kernel."""
    if not is_present():
        return {}
    shell = _shell()
    # The first follows a renaming. Either may be relative to the server's root, which the kernel does not know.
    name = shell.user_ns.get("__session__") or os.environ.get("JPY_SESSION_NAME") or ""
    known = {
        "notebook": name.endswith(".ipynb")
        and str(Path(name) if Path(name).is_absolute() else Path.cwd() / Path(name).name),
        "cell": (shell.parent_header or {}).get("metadata", {}).get("cellId"),
    }
    return {key: value for key, value in known.items() if value}


def has_magic(name: str) -> bool:
    shell = _shell()
    return bool(shell and (shell.find_line_magic(name) or shell.find_cell_magic(name)))


def renew_magics() -> None:
    """Give every engine its magic, in a shell that has loaded nbtrain."""
    if (shell := _shell()) and "nbtrain" in shell.extension_manager.loaded:
        sys.modules["nbtrain"].load_ipython_extension(shell)


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def share_token() -> None:
    """Put the secret HF_TOKEN where workers look. As in huggingface_hub, a variable or a login comes first."""
    global _may_ask
    if not _may_ask or "google.colab" not in sys.modules or os.environ.keys() & {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}:
        return
    try:
        from google.colab import userdata
        from huggingface_hub import constants

        if not Path(constants.HF_TOKEN_PATH).exists() and (token := userdata.get("HF_TOKEN").strip()):
            os.environ["HF_TOKEN"] = token
    except Exception as error:  # Public models still load.
        # A secret may yet be added. A refusal stands, and with no page open each question costs ten seconds.
        _may_ask = type(error).__name__ == "SecretNotFoundError"


def wait_until_ended(folder: RunFolder, timeout: float | None) -> None:
    deadline = None if timeout is None else time.monotonic() + timeout
    bar = _Bar(folder) if not is_present() and sys.stderr.isatty() and folder.state()["status"] in ACTIVE else None
    try:
        # The supervisor lets go of its lock only once every worker is gone.
        while folder.is_alive() or copies.reconnect(folder):
            if folder.stop_requested() and folder.state().get("cannot_stop"):
                raise copies.stop_refusal(folder)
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
        if panels := sys.modules.get("nbtrain.widgets.base"):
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
