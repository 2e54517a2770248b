"""The panel for trying a model. Requests run in threads, and a newer one replaces an older one."""

import threading
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
import traitlets

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.kernels_support.store.marks import Marks, marks_without_run
from nbtrain.widgets.base import Displayed, bundle

FindModel = Callable[[str | None, Callable[[], bool]], ServedModel]
"""From a variant's name, and a function that says whether the answer is still wanted."""


class Playground(Displayed):
    _esm = bundle("playground.js")
    _setup = traitlets.Any().tag(sync=True)
    _marked = traitlets.Int().tag(sync=True)

    def __init__(
        self,
        title: str,
        find_model: FindModel,
        *,
        call: str | None,
        variants: Sequence[str] = (),
        marks: Path | None = None,
    ) -> None:
        """`call` is what the shown code calls the run. Without one, the code uses plain transformers."""
        self._marks = Marks(marks or marks_without_run(title))
        super().__init__(_setup={"title": title, "call": call, "variants": list(variants)}, _marked=len(self._marks))
        self._find_model = find_model
        self._request: Any = None
        self.on_msg(self._on_message)
        threading.Thread(target=self._warm_up, daemon=True).start()

    @property
    def preferences(self) -> pd.DataFrame:
        """The choices made between two replies in any chat with this run, as pairs for DPO or a reward model."""
        return self._marks.preferences()

    @property
    def ratings(self) -> pd.DataFrame:
        """The same as good and bad replies for KTO, with those that were both bad."""
        return self._marks.ratings()

    @property
    def marks(self) -> pd.DataFrame:
        """Every verdict, ties included."""
        return self._marks.table()

    def __repr__(self) -> str:
        return f"<Playground of {self._setup['title']}>"

    def _summary(self) -> tuple[str, str]:
        text = f"Playground of {self._setup['title']}. Run this cell to try the model."
        return f"<p>{escape(text)}</p>", text

    def _warm_up(self) -> None:
        try:
            self._setup = self._setup | self._find_model(None, lambda: self.comm is None).call("playground")
        except (InputError, RunFailed) as error:
            self._setup = self._setup | {"error": str(error)}

    def _on_message(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        if message["action"] in ("mark", "unmark"):
            self._mark(message)
            return
        self._request = message["request"]
        self.send({"request": message["request"], "received": True})
        if message["action"] == "play":
            threading.Thread(target=self._play, args=(message,), daemon=True).start()

    def _mark(self, message: dict[str, Any]) -> None:
        try:
            self._marks.add(message) if message["action"] == "mark" else self._marks.remove(message["id"])
        except InputError as error:
            self.send({"request": message["id"], "unsaved": str(error)})
        else:
            self._marked = len(self._marks)
            self.send({"request": message["id"], "saved": True})

    def _play(self, message: dict[str, Any]) -> None:
        request = message["request"]

        def is_replaced() -> bool:
            return bool(self._request != request)

        ending: dict[str, Any] = {"done": True}
        try:
            model = self._find_model(message.get("variant"), is_replaced)
            for update in model.stream("play", (message["texts"], message["decoding"]), {}, is_replaced):
                self.send({"request": request, **update})
            ending["step"] = model.step
        except (InputError, RunFailed) as error:
            ending["error"] = str(error)
        self.send({"request": request, **ending})
