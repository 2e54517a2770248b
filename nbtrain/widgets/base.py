"""What the panels share: their script, and a static stand-in for when there is no kernel."""

from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.display import display, update_display

from nbtrain.core.errors import InputError
from nbtrain.widgets.following import close_abandoned, follow

_STATIC = Path(__file__).with_name("static")
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
# A reopened notebook has no widget to show, and JupyterLab puts an error in its place. The summary hides that.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ .jp-OutputArea-child .nbtrain-summary):not(:has(.nbt)){display:none}</style>"
)


def bundle(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


class Displayed(anywidget.AnyWidget):
    """Shows as two outputs: the live view, then a summary that the live view hides while it is there."""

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

    def _act(self, action: str, message: dict[str, Any]) -> None:
        """Do what the browser asks, or refuse with an InputError."""

    def _on_message(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        error = None
        try:
            self._act(message["action"], message)
        except InputError as refusal:
            error = str(refusal)
        self.send({"answered": message.get("request"), "error": error})

    def _summary(self) -> tuple[str, str]:
        """As HTML, and as text."""
        raise NotImplementedError

    def _ipython_display_(self) -> None:
        self._summary_id = f"nbtrain-{self.model_id}"
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display({_WIDGET_VIEW: data[_WIDGET_VIEW], "text/plain": ""}, metadata=metadata, raw=True)
        display(self._summary_bundle(), raw=True, display_id=self._summary_id)
        self._was_displayed = True
        close_abandoned(self)

    def _update_summary(self) -> None:
        if self._was_displayed:
            update_display(self._summary_bundle(), raw=True, display_id=self._summary_id)

    def _summary_bundle(self) -> dict[str, Any]:
        html, text = self._summary()
        classes = f"nbtrain-summary {self._summary_id} tex2jax_ignore mathjax_ignore"
        return {"text/html": f'<div class="{classes}">{_HIDE_DEAD_WIDGET}{html}</div>', "text/plain": text}
