"""Runs and exports that the released commit made, on tiny models. scripts/make_released_fixture.py writes the archive.

For each case, the archive has a finished run in done/, the same run stopped half way in stopped/, an export, and in
answers.json what the finished run predicted.
"""

import json
import tarfile
from pathlib import Path

from helpers import largest_difference, usual_difference

COMMIT = "23b5dd9"
ARCHIVE = Path(__file__).parents[1] / "fixtures" / f"released-{COMMIT}.tar.xz"
ROOT = "@ROOT@"
"""Stands in the archive for the folder that it is unpacked in."""

_SHORT = {"max_steps": 24, "eval_every": 99, "precision": "fp32"}
_CHAT = {"data": "pairs.jsonl", "model": "models/gpt2", "eval": 0.1, "batch_size": 4, "lr": 1e-3, **_SHORT}
# The engine, its options, the stage to stop in, the model to compare, and what to predict.
CASES = {
    "classify": (
        "finetune",
        {"data": "reviews.csv", "model": "models/bert", "batch_size": 4, "grad_accum": 2, "lr": 2e-3, **_SHORT}
        | {"trainer_arg": {"max_grad_norm": 0.5, "label_smoothing_factor": 0.1, "adam_beta1": 0.8}},
        "train",
        "train/models/model",
        ["the soup was fine"],
    ),
    "lora": (
        "finetune",
        {"data": "fables.txt", "task": "lm", "model": "models/gpt2", "block_size": 16, "lora": 2, "lr": 1e-2, **_SHORT},
        "train",
        "train/models/model",
        ["The fox"],
    ),
    "dpo": ("rlhf", _CHAT | {"stages": "sft,dpo"}, "dpo", "dpo/models/actor", ["How?"]),
    "ppo": (
        "rlhf",
        _CHAT | {"stages": "rm,ppo", "max_new_tokens": 4, "ppo_max_steps": 8},
        "ppo",
        "ppo/models/actor",
        ["How?"],
    ),
    "caption": (
        "caption",
        {"data": "captions.csv", "encoder": "models/resnet", "image_size": 64, "embed_size": 8, "hidden_size": 8}
        | {"batch_size": 4, "eval": 0.2, **_SHORT},
        "train",
        "train/models/model",
        ["images/0.png"],
    ),
    "widedeep": (
        "widedeep",
        {
            "data": "clicks.csv",
            "hidden_size": "8",
            "embed_size": 2,
            "batch_size": 8,
            "max_steps": 200,
            "eval_every": 999,
        },
        "train",
        "train/models/model",
        "clicks.csv",
    ),
    "translate": (
        "nmt_compress",
        {"data": "phrases.csv", "src": "en", "tgt": "de", "model": "models/marian", "batch_tokens": 100, "lr": 3e-3}
        | {"compress": "prune:0.5+int8", "recovery_steps": 4, "num_beams": 1, "eval": 0.05, **_SHORT},
        "base",
        "base/models/base",
        ["The dog sees the cat."],
    ),
}


def unpack(folder):
    """Returns what each finished run predicted."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    for path in Path(folder).rglob("*.json"):
        if ROOT in (text := path.read_text()):
            path.write_text(text.replace(ROOT, str(Path(folder).absolute())))
    return json.loads(Path(folder, "answers.json").read_text())


def assert_same_weights(name, ours, theirs):
    if name == "caption":  # Its frozen encoder runs in bf16 on some processors, and did for the archive.
        assert largest_difference(ours, theirs) < 5e-3
    else:
        assert usual_difference(ours, theirs) < 1e-5
