"""The panel for trying a model. Requests run in threads, and a newer one replaces an older one."""

import threading
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import pandas as pd
import traitlets

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.widgets.base import Displayed, bundle

FindModel = Callable[[str | None, Callable[[], bool]], ServedModel]
"""From a variant's name, and a function that says whether the answer is still wanted."""


class Playground(Displayed):
    _esm = bundle("playground.js")
    _setup = traitlets.Any().tag(sync=True)
    _preferences: Any = traitlets.List().tag(sync=True)

    def __init__(self, title: str, find_model: FindModel, *, call: str | None, variants: Sequence[str] = ()) -> None:
        """`call` is what the shown code calls the run. Without one, the code uses plain transformers."""
        super().__init__(_setup={"title": title, "call": call, "variants": list(variants)})
        self._find_model = find_model
        self._request: Any = None
        self.on_msg(self._on_message)
        threading.Thread(target=self._warm_up, daemon=True).start()

    @property
    def preferences(self) -> pd.DataFrame:
        """The choices made between two replies in a chat, in a shape that %rlhf takes."""
        rows = []
        for made in self._preferences:
            turns = [
                {"role": "assistant" if number % 2 else "user", "content": text}
                for number, text in enumerate(made["turns"])
            ]
            rows.append([turns if len(turns) > 1 else made["turns"][0], made["chosen"], made["rejected"]])
        return pd.DataFrame(rows, columns=["prompt", "chosen", "rejected"])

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
        self._request = message["request"]
        self.send({"request": message["request"], "received": True})
        if message["action"] == "play":
            threading.Thread(target=self._play, args=(message,), daemon=True).start()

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
