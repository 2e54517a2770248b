"""What the panels share: their script, and a static stand-in for when there is no kernel."""

import re
from functools import cache
from pathlib import Path

import anywidget
import traitlets
from IPython.display import display, update_display

_STATIC = Path(__file__).with_name("static")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
# A reopened notebook has no widget to show, and JupyterLab puts an error in its place. The summary hides that.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ .jp-OutputArea-child .nbtrain-summary):not(:has(.nbt)){display:none}</style>"
)


@cache
def bundle(entry: str) -> str:
    """anywidget loads a single module, so ours are joined, each after those that it imports."""
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        source = (_STATIC / name).read_text(encoding="utf-8")
        for imported in _IMPORT.findall(source):
            if imported not in sources:
                add(imported)
        sources[name] = re.sub(r"^export (?!default)", "", _IMPORT.sub("", source), flags=re.MULTILINE)

    add(entry)
    return "\n".join(sources.values())


class Displayed(anywidget.AnyWidget):
    """Shows as two outputs: the live view, then a summary that the live view hides while it is there."""

    _css = (_STATIC / "style.css").read_text(encoding="utf-8")
    _summary_id = traitlets.Unicode().tag(sync=True)
    _was_displayed = False

    def _summary(self) -> tuple[str, str]:
        """As HTML, and as text."""
        raise NotImplementedError

    def _ipython_display_(self) -> None:
        self._summary_id = f"nbtrain-{self.model_id}"
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display({_WIDGET_VIEW: data[_WIDGET_VIEW], "text/plain": ""}, metadata=metadata, raw=True)
        display(self._summary_bundle(), raw=True, display_id=self._summary_id)
        self._was_displayed = True

    def _update_summary(self) -> None:
        if self._was_displayed:
            update_display(self._summary_bundle(), raw=True, display_id=self._summary_id)

    def _summary_bundle(self) -> dict[str, str]:
        html, text = self._summary()
        classes = f"nbtrain-summary {self._summary_id} tex2jax_ignore mathjax_ignore"
        return {"text/html": f'<div class="{classes}">{_HIDE_DEAD_WIDGET}{html}</div>', "text/plain": text}
