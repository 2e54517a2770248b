"""A few steps of each kind of training on a tiny model, in this process."""

import pytest
import released
from helpers import easy, without_dropout
from in_process import InProcess

from nbtrain.data import samples

_SHORT = {"max_steps": 12, "eval_every": 99, "precision": "fp32", "lr": 1e-3}


class ShortRuns:
    def __init__(self, models):
        self.models = models

    def __call__(self, kind, folder="work", **changes):
        """Returns the run, not yet trained. Its `trained` is the folder of its model."""
        pairs = {"data": samples.make("preferences")[:100], "eval": 0.05, "batch_size": 4}
        text = {"data": samples.make("fables")[:60][["text"]], "line_by_line": True, "batch_size": 4, "eval": 0.05}
        engine, model, trained, options = {
            "classify": ("finetune", "bert", "train/models/model", {"data": easy(rows=100), "batch_size": 8}),
            "mlm": ("finetune", "bert", "train/models/model", text | {"task": "mlm"}),
            "lm": ("finetune", "gpt2", "train/models/model", text | {"task": "lm"}),
            "sft": ("rlhf", "llama", "sft/models/sft", pairs | {"stages": "sft"}),
            "rm": ("rlhf", "gpt2", "rm/models/reward", pairs | {"stages": "rm"}),
            "dpo": ("rlhf", "llama", "dpo/models/actor", pairs | {"stages": "dpo"}),
            "translate": (
                "nmt_compress",
                "marian",
                "base/models/base",
                {"data": samples.make("phrases")[:120], "src": "en", "tgt": "de", "batch_tokens": 100}
                | {"compress": "none", "num_beams": 1, "eval": 0.03},
            ),
        }[kind]
        run = InProcess(engine, _SHORT | options | {"model": self.models[model]} | changes, folder)
        run.trained = f"{folder}/{trained}"
        return run


@pytest.fixture(scope="session")
def short_run(bert, gpt2, llama, tmp_path_factory):
    """Without dropout, so that two ways of computing a step can be compared."""
    folder = tmp_path_factory.mktemp("short")
    released.unpack(folder / "released")
    models = {"bert": bert, "gpt2": gpt2, "llama": llama, "marian": folder / "released/models/marian"}
    return ShortRuns({name: without_dropout(model, folder / name) for name, model in models.items()})
