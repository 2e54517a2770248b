"""The kernel's side of a panel's Export control."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.store.folder import RunFolder

Export = Callable[[str, dict[str, Any], Callable[[str], None]], None]
"""From a folder, the keywords of `export`, and a function that takes what the user is to be told."""
_KEYWORDS = ("variant", "format", "dtype", "quantization")


class ExportControl:
    def __init__(self, folder: RunFolder, export: Export, show: Callable[[dict[str, Any]], None]) -> None:
        record = folder.record()
        self._export, self._show, self._busy = export, show, threading.Lock()
        self._menu = {
            "formats": list(get_engine(record["engine"]).exporter.menu(record["options"]).items()),
            "variants": [name for stage in reversed(record["stages"]) for name in stage["variants"]],
        }
        show(self._menu)

    def start(self, message: Mapping[str, Any]) -> None:
        """In a thread, since an export takes a while and the panel must go on answering."""
        if self._busy.acquire(blocking=False):
            self._show(self._menu | {"is_busy": True})
            keywords = {name: message[name] for name in _KEYWORDS if message.get(name)}
            threading.Thread(target=self._work, args=(str(message["path"]), keywords), daemon=True).start()

    def _work(self, path: str, keywords: dict[str, Any]) -> None:
        ending: dict[str, Any] = {"told": []}
        try:
            self._export(path, keywords, ending["told"].append)
        except Exception as error:  # Nobody else would see it.
            ending["error"] = str(error) if isinstance(error, InputError | RunFailed) else repr(error)
        self._busy.release()
        self._show(self._menu | ending)
