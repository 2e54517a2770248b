"""What the panels share: their script, their static stand-in, and the one thread that keeps them current."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.display import display, update_display

from nbtrain.core.errors import InputError
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.widgets.summary import PICTURE_WIDTH, GroupView, Summary, state_of, summarise
from nbtrain.widgets.view_model import RunView

_PUSH_SECONDS = 0.25
_MOST_ALIKE = 3

_widgets: list[Any] = []
lock = threading.RLock()
_STATIC = Path(__file__).with_name("static")
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_RESTING_SECONDS, _SUMMARY_SECONDS = 1.0, 20.0
_SUMMARY_TYPE = "application/vnd.nbtrain.summary+json"
"""JupyterLab's extension shows this as a live panel, once the widget is gone."""


def follow(widget: Any) -> None:
    with lock:
        if not any(thread.name == __name__ for thread in threading.enumerate()):
            threading.Thread(target=_watch, name=__name__, daemon=True).start()
        _widgets.append(widget)
        close_abandoned(widget)


def close_abandoned(newest: Any) -> None:
    """Running a cell again abandons its panel without telling us. One that was never shown closes none that was."""
    with lock:
        kind = newest._subject, newest._was_displayed
        alike = [one for one in _widgets if one._subject and (one._subject, one._was_displayed) == kind]
        for old in [one for one in alike if one is not newest][: 1 - _MOST_ALIKE]:
            old.close()
        _widgets[:] = [one for one in _widgets if one.comm is not None]


def catch_up(folder: RunFolder) -> None:
    """Bring a run's panels up to date now, so that a notebook saved after a wait holds the final summary."""
    for widget in list(_widgets):
        if folder in (widget._subject or ()) and widget.comm is not None:
            widget._push()


def _watch() -> None:
    while True:
        time.sleep(_PUSH_SECONDS)
        for widget in list(_widgets):
            try:
                if widget.comm is not None and widget._is_due():
                    widget._push()
            except Exception:  # One unreadable run must not freeze the other panels.
                logging.getLogger(__name__).debug("A panel could not be refreshed.", exc_info=True)


def bundle(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


class Displayed(anywidget.AnyWidget):
    """Shows as the live view, and then a summary that the live view hides while it is there."""

    _css = bundle("style.css")
    _summary_id = traitlets.Unicode().tag(sync=True)
    _was_displayed = False
    _subject: Any = None
    """Widgets with the same one show the same thing."""

    def __init__(self, **traits: Any) -> None:
        super().__init__(**traits)
        self.on_msg(self._on_message)
        follow(self)

    def _push(self) -> None:
        """Send what has changed. A thread calls this while `_is_due`."""

    def _is_due(self) -> bool:
        return True

    def _act(self, action: str, message: dict[str, Any]) -> Any:
        """Do what the browser asks and return any answer, or refuse with an InputError."""

    def _on_message(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        error = result = None
        try:
            result = self._act(message["action"], message)
        except InputError as refusal:
            error = str(refusal)
        self.send({"answered": message.get("request"), "error": error, "result": result})

    def _summary(self) -> Summary:
        raise NotImplementedError

    def _ipython_display_(self) -> None:
        self._summary_id = f"nbtrain-{self.model_id}"
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display({_WIDGET_VIEW: data[_WIDGET_VIEW], "text/plain": ""}, metadata=metadata, raw=True)
        self._show_summary(display)
        self._was_displayed = True
        close_abandoned(self)

    def _update_summary(self) -> None:
        if self._was_displayed:
            self._show_summary(update_display)

    def _show_summary(self, show: Callable[..., Any]) -> None:
        sizes = {"image/png": {"width": PICTURE_WIDTH}}
        for number, output in enumerate(self._outputs(self._summary())):
            show(output, raw=True, display_id=f"{self._summary_id}-{number}", metadata=sizes if number else {})

    def _outputs(self, summary: Summary) -> list[dict[str, Any]]:
        classes = f"nbtrain-summary {self._summary_id} tex2jax_ignore mathjax_ignore"
        return [{"text/html": f'<div class="{classes}">{summary.html}</div>', "text/plain": summary.text}]


class LivePanel(Displayed):
    # Traits and not messages: a view that opens while a cell blocks cannot ask for anything.
    _header = traitlets.Any().tag(sync=True)
    _curves = traitlets.Any().tag(sync=True)
    _versions = traitlets.Any().tag(sync=True)

    def __init__(self, view: RunView | GroupView, folders: Sequence[RunFolder], **traits: Any) -> None:
        self._view, self._subject, self._changes = view, tuple(folders), Counter[str]()
        self._refreshed = self._summarised = time.monotonic()
        super().__init__(_versions={}, **traits, **{f"_{name}": value for name, value in self._news().items()})

    def _news(self) -> dict[str, Any]:
        return {name: self._view.section(name) for name in self._view.refresh()}

    def _is_due(self) -> bool:
        return self._header["status"] in ACTIVE or time.monotonic() - self._refreshed > _RESTING_SECONDS

    def _push(self) -> None:
        with lock:
            before = state_of(self._header)
            # The status is read last but may be newer than the log, so an ending is followed by one more look.
            for _ in range(2):
                news = {name: value for name, value in self._news().items() if value != getattr(self, f"_{name}")}
                self._changes.update(news.keys())
                with self.hold_sync():
                    for name, value in (news | {"versions": dict(self._changes)}).items():
                        setattr(self, f"_{name}", value)
                if state_of(self._header) == before:
                    break
            self._refreshed = time.monotonic()
            is_stale = self._header["status"] in ACTIVE and self._refreshed - self._summarised > _SUMMARY_SECONDS
            if is_stale or before != state_of(self._header):
                self._summarised = self._refreshed
                self._update_summary()

    def _act(self, action: str, message: dict[str, Any]) -> Any:
        # Those that wait go first, or each would start as the one before it stopped.
        for status in ACTIVE if action == "stop" else ():
            for folder in (folder for folder in self._subject if folder.state()["status"] == status):
                folder.request_stop()
        self._push()
        if action == "poll":  # Some front ends drop what a thread pushes, and take only what answers them.
            with lock:
                missed = [name for name, count in self._changes.items() if message["versions"].get(name) != count]
                self.send_state(["_versions", *(f"_{name}" for name in missed)])

    def _summary(self) -> Summary:
        with lock:
            return summarise(self._view)

    def _outputs(self, summary: Summary) -> list[dict[str, Any]]:
        saved = {
            "id": self._summary_id,
            "runs": [folder.id for folder in self._subject],
            "isGroup": isinstance(self._view, GroupView),
            "state": state_of(self._header),
        }
        [scores] = super()._outputs(summary)
        picture = {"text/plain": ""} | ({"image/png": summary.picture} if summary.picture else {})
        return [scores | {_SUMMARY_TYPE: saved}, picture | {_SUMMARY_TYPE: saved | {"isPicture": True}}]
