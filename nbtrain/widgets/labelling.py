"""The panel of %label."""

from collections.abc import Callable
from html import escape
from typing import Any

import traitlets

from nbtrain.core.errors import InputError, counted
from nbtrain.widgets.base import Displayed, bundle, lock
from nbtrain.widgets.summary import Summary


class LabellingPanel(Displayed):
    _esm = bundle("labelling.js")
    _labelling = traitlets.Any().tag(sync=True)

    def __init__(self, view: Callable[[], dict[str, Any]], decide: Callable[[int, str, Any], None]) -> None:
        self._view, self._decide, self._subject = view, decide, ("labelling",)
        super().__init__(_labelling=view())

    def _push(self) -> None:
        with lock:
            before, self._labelling = self._labelling, self._view()
            if any(before[name] != self._labelling[name] for name in ("labelled", "score")):
                self._update_summary()

    def _act(self, action: str, message: dict[str, Any]) -> None:
        if action == "decide":
            if type(position := message["body"].get("position")) is not int:
                raise InputError("A decision names a row by its position.")
            self._decide(position, message["body"].get("action"), message["body"].get("label"))
        self._push()
        self.send_state("_labelling")  # Some front ends take only what answers them.

    def _summary(self) -> Summary:
        shown = self._labelling
        text = f"{shown['labelled']:,} of {counted(shown['total'], 'row')} have a label. Run this cell to go on."
        return Summary(escape(text), text)

    def __repr__(self) -> str:
        return "<Labelling panel>"
