"""A model that answers: what a run and an export have in common, and an export or a hub model on its own."""

import json
import os
from abc import ABC, abstractmethod
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from nbtrain.api.exports import destination_at, part_of_export
from nbtrain.api.notices import with_caveats_told
from nbtrain.core.errors import InputError, checking_keywords, did_you_mean, listing, members_checking_keywords
from nbtrain.engines.base import Engine
from nbtrain.engines.nmt_compress.options import ENGINE_NAME, export_format
from nbtrain.engines.predictor import as_prompts, single_or_listed
from nbtrain.engines.registry import get_engine
from nbtrain.engines.slices import Scored
from nbtrain.export.pipeline import Checking, export
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.models.folders import engine_of, format_of
from nbtrain.training.options import RUN_PREFIX, Model


@members_checking_keywords
class TrainedModel(ABC):
    _called: ClassVar[str]
    """For messages, such as "A run"."""

    def predict(self, inputs: Any, *, live: bool = False, variant: str | None = None, **options: Any) -> pd.DataFrame:
        """Return a row for each input, in order and with a frame's index.

        A table is read by the columns used in training.
        """
        source = self._engine.inputs(inputs)
        model = self._model(live, variant)
        result: pd.DataFrame = model.call("predict", source, **options)
        if model.step is not None:
            result.attrs["step"] = model.step
        return result

    def evaluate(
        self, data: Any, *, by: str | None = None, corpus: Any = None, live: bool = False, variant: str | None = None
    ) -> Any:
        """Return the metrics on any labelled data. With `by`, return a frame of them for each value of that column.

        `corpus` has the passages that the data's queries search.
        """
        source = self._labelled(data if by is None else _numbered(data))
        if corpus is not None:
            source = self._engine.with_corpus(source, corpus)
        if by is not None:
            return self._model(live, variant).call("evaluate_by", source, _one_column(by))
        return with_caveats_told(self._model(live, variant).call("evaluate", source))

    def embed(self, inputs: Any, *, live: bool = False, variant: str | None = None, **options: Any) -> np.ndarray:
        """Return the model's vector for each input.

        An embedding model reads them as queries, or with `passages=True`.
        """
        source = self._engine.inputs(inputs)
        vectors: np.ndarray = self._model(live, variant).call("embed", source, **options)
        return vectors

    def generate(self, prompt: Any, *, live: bool = False, variant: str | None = None, **decoding: Any) -> Any:
        """Return a language model's continuation of a text or reply to a conversation, or a list of them for a list.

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

    def _labelled(self, data: Any) -> Any:
        return self._engine.labelled(data)

    def _call(self, method: str, *arguments: Any, live: bool = False, variant: str | None = None) -> Any:
        return self._model(live, variant).call(method, *arguments)

    def _scored_rows(self, data: Any, by: str | None, is_raw: bool) -> Scored:
        """A run's own held-out rows are not raw, since any --map has turned them already."""
        numbered = _numbered(data)
        source = self._labelled(numbered) if is_raw else self._engine.labelled(numbered)
        scored: Scored = self._call("scored_rows", source, None if by is None else _one_column(by))
        if numbered is not data and scored.rows.index.isin(numbered.index).all():
            scored.rows.index = data.index[scored.rows.index]
        return scored


def _numbered(data: Any) -> Any:
    """Number a frame whose index repeats, so that each result finds its own row."""
    return data.reset_index(drop=True) if isinstance(data, pd.DataFrame) and not data.index.is_unique else data


def _one_column(by: Any) -> str:
    if not isinstance(by, str | int):
        raise InputError("by takes the name of one column of the data. For several, join them into a new column first.")
    return str(by)


@members_checking_keywords
class SavedModel(TrainedModel):
    """Its members mean what a run's do. `variant=` picks among the models of a whole %rlhf export."""

    _called = "An opened model"
    _variants: tuple[str, ...] = ()

    def __init__(self, name: str, hosted: ServedModel, variants: tuple[str, ...] = ()) -> None:
        """The `variants` are folders beside the `hosted` model, which is one of them."""
        self._name, self._hosted, self._variants = name, hosted, variants

    def load(self, *, variant: str | None = None) -> Any:
        if format_of(Path(folder := self._model(False, variant).model)) == "gguf":
            raise InputError("A GGUF model runs in llama.cpp's or Ollama's own process, so there is nothing to load.")
        native = self._engine.predictor(folder, "cpu", self._hosted.settings).native()
        return native.session if format_of(Path(folder)) == "onnx" else native

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        variant: str | None = None,
        check: bool = True,
        check_data: Any = None,
        check_rows: int | None = None,
        **options: Any,
    ) -> Path:
        """Convert it to another format. It holds no evaluation rows, so it is checked only on `check_data`."""
        model, to = self._model(False, variant), destination_at(path)
        if not engine_of(source := Path(model.model)):
            raise InputError(f"{self._name} is not a model that nbtrain exported, so its task is not known for sure.")
        if to.folder == (source.parent if self._variants else source) or to.folder.is_relative_to(source):
            raise InputError(f"{path} is the export itself, or lies in it. Give another folder.")
        export({"": part_of_export(model)}, to, Checking.of(check, check_data, check_rows), options)
        return to.folder

    def playground(self, *, variant: str | None = None) -> Any:
        from nbtrain.widgets.playground import Playground

        self._model(False, variant)
        offered = [name for name in self._variants if name == variant or name not in self._engine.scoring_variants]
        offered.sort(key=lambda name: name != Path(self._hosted.model).name)
        trust = ", trust_remote_code=True" * bool(self._hosted.settings.get("trust_remote_code"))
        call = f"nbtrain.open_model({json.dumps(self._name, ensure_ascii=False)}{trust})"
        return Playground(
            self._name,
            lambda chosen, *_: self._model(False, chosen),
            lambda: ("done", offered),
            call=call,
            variant=variant,
        )

    def __repr__(self) -> str:
        return f"<%{self._engine.name} model in {self._name}>"

    @property
    def _engine(self) -> Engine:
        return get_engine(self._hosted.engine)

    def _call(self, method: str, *arguments: Any, live: bool = False, variant: str | None = None) -> Any:
        return self._model(False, variant if self._variants else None).call(method, *arguments)

    def _model(self, live: bool, variant: str | None) -> ServedModel:
        if live:
            raise InputError(f"live is for a run that is training, and {self._name} is a saved model. Leave it out.")
        if variant is None:
            return self._hosted
        if variant not in self._variants:
            known = f"It has: {listing(self._variants)}." if self._variants else "It holds one model."
            raise InputError(f"{self._name} has no variant {variant}.{did_you_mean(variant, self._variants)} {known}")
        folder = str(Path(self._hosted.model).with_name(variant))
        return ServedModel(folder, self._hosted.engine, folder, self._hosted.settings)


def open_saved(path: str | os.PathLike[str], trust_remote_code: bool) -> SavedModel:
    try:
        location = Model().convert(path)
    except ValueError as error:
        raise InputError(f"The model {error}") from None
    folder = Path(location)
    if location.startswith(RUN_PREFIX) or (folder / "run.json").exists():
        raise InputError(f"{path} is a run. Open it with nbtrain.open_run, or export it first.")
    is_part = folder.is_absolute() and folder != Path(path).expanduser().resolve()
    variants = tuple(sorted(part.name for part in folder.parent.iterdir() if engine_of(part))) if is_part else ()
    engine = engine_of(folder) or (ENGINE_NAME if export_format(folder) else "finetune")
    get_engine(engine).require_packages(None)
    hosted = ServedModel(location, engine, location, {"trust_remote_code": trust_remote_code})
    return SavedModel(str(path), hosted, variants)
