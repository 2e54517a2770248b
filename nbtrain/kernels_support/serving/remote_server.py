"""The agent of a remote machine, in the run's own environment, where it also answers for the run's models."""

import pickle
from dataclasses import replace
from typing import Any

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.kernels_support.execution.remote.agent import UNANSWERED, Agent
from nbtrain.kernels_support.serving.model_client import ModelGone, ServedModel
from nbtrain.kernels_support.serving.plain_values import encoded
from nbtrain.kernels_support.serving.run_models import served_model


class ModelAgent(Agent):
    """A call's failure is its result, since the connection and the warm model should outlast it."""

    _model: ServedModel | None = None

    def do_find(self, run: str, variant: str | None, live: bool) -> dict[str, Any]:
        try:
            self._model = served_model(self.folder(run), variant, live=live, cancelled=self.wire.has_news)
        except (InputError, RunFailed) as error:
            return _failure(error)
        return {"step": self._model.step, "asked": str(self.home / "runs" / run / "asked")}

    def do_call(self, method: str, hints: dict[str, Any]) -> dict[str, Any]:
        """Ask the model that was found last."""
        assert self._model
        (arguments, keywords), self.content = pickle.loads(self.content), b""
        model = replace(self._model, settings={**self._model.settings, **hints}, is_quiet=True)
        replies = model.stream(method, arguments, keywords, self.wire.has_news)
        try:
            while True:
                self.wire.send({"part": encoded(next(replies))})
        except StopIteration as end:
            return {"value": encoded(end.value), "why_on_cpu": model.why_on_cpu}
        except (InputError, RunFailed) as error:
            return _failure(error)

    def do_cancel(self) -> object:
        """Its coming has ended any call."""
        return UNANSWERED


def _failure(error: Exception) -> dict[str, Any]:
    kind = "gone" if isinstance(error, ModelGone) else "input" if isinstance(error, InputError) else "failed"
    return {"failure": kind, "text": str(error)}


if __name__ == "__main__":
    ModelAgent().serve()
