"""What a run and an opened export have in common: a model that answers."""

from abc import ABC, abstractmethod
from functools import partial, update_wrapper
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from nbtrain.api.announcing import with_unseen_labels_told
from nbtrain.core.keywords import checking_keywords, members_checking_keywords
from nbtrain.engines.base import Engine
from nbtrain.engines.prompts import as_prompts, single_or_listed
from nbtrain.kernels_support.serving.model_client import ServedModel


@members_checking_keywords
class TrainedModel(ABC):
    _called: ClassVar[str]
    """For messages, such as "A run"."""

    def predict(self, inputs: Any, *, live: bool = False, variant: str | None = None, **options: Any) -> pd.DataFrame:
        """A row for each input, in order and with a frame's index. A table is read by the columns used in training."""
        source = self._engine.inputs(inputs)
        model = self._model(live, variant)
        result: pd.DataFrame = model.call("predict", source, **options)
        if model.step is not None:
            result.attrs["step"] = model.step
        return result

    def evaluate(self, data: Any, *, live: bool = False, variant: str | None = None) -> dict[str, Any]:
        """The metrics on any labelled data."""
        source = self._engine.labelled(data)
        return with_unseen_labels_told(self._model(live, variant).call("evaluate", source))

    def embed(self, inputs: Any, *, live: bool = False, variant: str | None = None, **options: Any) -> np.ndarray:
        """The model's vector for each input. An embedding model reads them as queries, or with `passages=True`."""
        source = self._engine.inputs(inputs)
        vectors: np.ndarray = self._model(live, variant).call("embed", source, **options)
        return vectors

    def generate(self, prompt: Any, *, live: bool = False, variant: str | None = None, **decoding: Any) -> Any:
        """A language model's continuation of a text or reply to a conversation, or a list of them for a list.

        The keywords are those of transformers' `generate`, plus `seed`. With `num_return_sequences` above 1,
        each continuation becomes a list.
        """
        prompts, is_single = as_prompts(prompt, "generate")  # First, since the model may be hours away.
        texts = single_or_listed(self._model(live, variant).call("generate", prompts, **decoding))
        return texts[0] if is_single else texts

    def __getattr__(self, name: str) -> Any:
        """Return a method that only some engines' models have."""
        if name.startswith("_") or name not in self._engine.members:
            raise AttributeError(f"{self._called} has no {name}.")
        member = self._engine.members[name]
        return update_wrapper(partial(checking_keywords(member, filled=1), self._call), member)

    @property
    @abstractmethod
    def _engine(self) -> Engine: ...

    @abstractmethod
    def _model(self, live: bool, variant: str | None) -> ServedModel: ...

    def _call(self, method: str, *arguments: Any, live: bool = False, variant: str | None = None) -> Any:
        return self._model(live, variant).call(method, *arguments)
