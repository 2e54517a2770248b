"""An export or a hub model, used without a run."""

import json
import os
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.api import generating
from nbtrain.api.announcing import with_unseen_labels_told
from nbtrain.api.exporting.export import Checking, Destination, Part, export
from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.keywords import checking_keywords, members_checking_keywords
from nbtrain.engines.nmt_compress.files import ENGINE_NAME, export_format
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.models.exports.record import format_of
from nbtrain.models.notes import engine_of
from nbtrain.training.options import RUN_PREFIX, Model


@members_checking_keywords
class SavedModel:
    """Its members mean what a run's do. `variant=` picks among the models of a whole %rlhf export."""

    _variants: tuple[str, ...] = ()

    def __init__(self, name: str, hosted: ServedModel, variants: tuple[str, ...] = ()) -> None:
        """The `variants` are folders beside the `hosted` model, which is one of them."""
        self._name, self._hosted, self._engine, self._variants = name, hosted, get_engine(hosted.engine), variants

    def predict(self, inputs: Any, *, variant: str | None = None, **options: Any) -> pd.DataFrame:
        result: pd.DataFrame = self._model(variant).call("predict", self._engine.inputs(inputs), **options)
        return result

    def evaluate(self, data: Any, *, variant: str | None = None) -> dict[str, Any]:
        return with_unseen_labels_told(self._model(variant).call("evaluate", self._engine.labelled(data)))

    def embed(self, inputs: Any, *, variant: str | None = None, **options: Any) -> np.ndarray:
        vectors: np.ndarray = self._model(variant).call("embed", self._engine.inputs(inputs), **options)
        return vectors

    def generate(self, prompt: Any, *, variant: str | None = None, **decoding: Any) -> Any:
        return generating.generate(lambda: self._model(variant), prompt, decoding)

    def load(self, *, variant: str | None = None) -> Any:
        if format_of(Path(folder := self._model(variant).model)) == "gguf":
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
        model, to = self._model(variant), Destination.at(path)
        if not engine_of(source := Path(model.model)):
            raise InputError(f"{self._name} is not a model that nbtrain exported, so its task is not known for sure.")
        if to.folder == (source.parent if self._variants else source) or to.folder.is_relative_to(source):
            raise InputError(f"{path} is the export itself, or lies in it. Give another folder.")
        export({"": Part.of_export(model)}, to, Checking.of(check, check_data, check_rows), options)
        return to.folder

    def playground(self, *, variant: str | None = None) -> Any:
        from nbtrain.widgets.playground import Playground

        self._model(variant)
        offered = [name for name in self._variants if name == variant or name not in self._engine.scoring_variants]
        offered.sort(key=lambda name: name != Path(self._hosted.model).name)
        trust = ", trust_remote_code=True" * bool(self._hosted.settings.get("trust_remote_code"))
        call = f"nbtrain.open_model({json.dumps(self._name, ensure_ascii=False)}{trust})"
        return Playground(
            self._name, lambda chosen, *_: self._model(chosen), lambda: ("done", offered), call=call, variant=variant
        )

    def __getattr__(self, name: str) -> Any:
        """Members that only some engines' models have."""
        if name.startswith("_") or name not in self._engine.members:
            raise AttributeError(f"An opened model has no {name}.")
        member = self._engine.members[name]
        return update_wrapper(partial(checking_keywords(member, filled=1), self._call), member)

    def __repr__(self) -> str:
        return f"<%{self._engine.name} model in {self._name}>"

    def _call(self, method: str, *arguments: Any, live: bool = False, variant: str | None = None) -> Any:
        return self._model(variant if self._variants else None).call(method, *arguments)

    def _model(self, variant: str | None) -> ServedModel:
        if variant is None:
            return self._hosted
        if variant not in self._variants:
            known = f"It has: {listing(self._variants)}." if self._variants else "It holds one model."
            raise InputError(f"{self._name} has no variant {variant}.{did_you_mean(variant, self._variants)} {known}")
        folder = str(Path(self._hosted.model).with_name(variant))
        return ServedModel(folder, self._hosted.engine, folder, self._hosted.settings)


def open_saved(path: str | os.PathLike[str], trust_remote_code: bool) -> SavedModel:
    try:
        location = Model(parts=("actor", "reward")).convert(path)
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
