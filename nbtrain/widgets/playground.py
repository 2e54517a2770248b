"""The panel for trying a model. Requests run in threads, and a newer one replaces an older one."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from html import escape
from typing import Any

import pandas as pd
import traitlets

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.kernels_support.serving.model_client import ModelGone, ServedModel
from nbtrain.kernels_support.store.folder import ACTIVE
from nbtrain.kernels_support.store.marks import Marks, marks_without_run
from nbtrain.widgets.base import Displayed, bundle
from nbtrain.widgets.summary import Summary

FindModel = Callable[[str | None, bool, Callable[[], bool]], ServedModel]
"""From a variant's name, whether the run is training, and a function that says whether the answer is still wanted."""
ListModels = Callable[[], tuple[str, list[str]]]
"""The run's status, and the variants that can answer now."""
_LOOK_SECONDS = 1.0


class Playground(Displayed):
    _esm = bundle("playground.js")
    _setup = traitlets.Any().tag(sync=True)
    _models = traitlets.Any().tag(sync=True)
    _marked = traitlets.Int().tag(sync=True)
    _turns = traitlets.Any([]).tag(sync=True)
    _offer = traitlets.Any([]).tag(sync=True)

    def __init__(
        self,
        title: str,
        find_model: FindModel,
        list_models: ListModels,
        *,
        call: str,
        variant: str | None = None,
        marks: Marks | None = None,
    ) -> None:
        """`call` is a Python expression for the run or the model. With a `variant`, no other is offered."""
        self._marks = Marks(marks_without_run(title)) if marks is None else marks
        self._find_model, self._list_models, self._variant = find_model, list_models, variant
        self._request: Any = None
        self._looked, self._warming = time.monotonic(), threading.Lock()
        self._about = {"title": title, "call": call, "variant": variant}
        super().__init__(_setup=self._about, _models=self._models_now(), _marked=len(self._marks))
        threading.Thread(target=self._warm_up, daemon=True).start()

    @property
    def preferences(self) -> pd.DataFrame:
        """Return the choices made in any chat with a run on this data, as pairs for DPO or a reward model."""
        return self._marks.preferences()

    @property
    def ratings(self) -> pd.DataFrame:
        """Return the same choices as good and bad replies for KTO, with those that were both bad."""
        return self._marks.ratings()

    @property
    def marks(self) -> pd.DataFrame:
        """Return every verdict, ties included."""
        return self._marks.table()

    def __repr__(self) -> str:
        return f"<Playground of {self._setup['title']}>"

    def _summary(self) -> Summary:
        text = f"Playground of {self._setup['title']}. Run this cell to try the model."
        return Summary(escape(text), text)

    def _models_now(self) -> dict[str, Any]:
        status, ready = self._list_models()
        return {
            "status": status,
            "variants": [] if self._variant else ready,
            "is_ready": self._variant in (None, *ready),
        }

    def _is_due(self) -> bool:
        return time.monotonic() - self._looked > _LOOK_SECONDS

    def _push(self) -> None:
        self._looked, before = time.monotonic(), self._models
        self._models = self._models_now()
        if self._setup.get("mode") == "chat":  # Another chat may have added some.
            self._marked = len(self._marks)
        if "mode" not in self._setup and before != self._models:
            threading.Thread(target=self._warm_up, daemon=True).start()

    def _model(self, variant: str | None, is_replaced: Callable[[], bool]) -> tuple[ServedModel, bool]:
        """Return the model, with whether its weights are still changing."""
        models = self._models_now()
        is_active = models["status"] in ACTIVE
        if is_active and not models["is_ready"]:
            raise InputError(f"The run has not come to {self._variant} yet. This playground starts once it has.")
        model = replace(self._find_model(variant or self._variant, is_active, is_replaced), is_quiet=True)
        return model, is_active and model.step is not None

    def _warm_up(self) -> None:
        with self._warming:
            try:
                if "mode" not in self._setup:
                    self._setup = self._about | self._model(None, lambda: self.comm is None)[0].call("playground")
            except ModelGone:
                threading.Thread(target=self._warm_up, daemon=True).start()
            except (InputError, RunFailed) as error:
                self._setup = self._about | {"error": str(error)}

    def _act(self, action: str, message: dict[str, Any]) -> None:
        if action in ("mark", "unmark"):
            self._marks.add(message) if action == "mark" else self._marks.remove(message["id"])
            self._marked = len(self._marks)
            return
        self._request = message["request"]
        self.send({"request": message["request"], "received": True})
        if action == "play":
            threading.Thread(target=self._play, args=(message,), daemon=True).start()

    def _play(self, message: dict[str, Any]) -> None:
        request, variant = message["request"], message.get("variant") or self._variant

        def is_replaced() -> bool:
            return bool(self._request != request)

        ending: dict[str, Any] = {"done": True}
        try:
            model, is_live = self._model(variant, is_replaced)
            for update in model.stream("play", (message["texts"], message["decoding"]), {}, is_replaced):
                self.send({"request": request, **update})
            ending["model"] = {"variant": variant, "step": model.step, "live": is_live}
            ending["note"] = model.why_on_cpu
        except ModelGone:
            return self._play(message)
        except (InputError, RunFailed) as error:
            ending["error"] = str(error)
        self.send({"request": request, **ending})
