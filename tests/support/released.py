"""Runs and exports that each released commit made, on tiny models. scripts/make_released_fixture.py writes an archive.

For each case, an archive has a finished run in done/, the same run stopped half way in stopped/, an export, and in
answers.json what the finished run predicted. The first also has the data and the starting models of them all.
"""

import json
import tarfile
from pathlib import Path

COMMITS = ("23b5dd9", "50c0fec")
RESULTS = ("done", "stopped", "exports", "answers.json")
ROOT = "@ROOT@"
"""Stands in the archive for the folder that it is unpacked in."""

_SHORT = {"max_steps": 24, "eval_every": 99, "precision": "fp32"}
_CHAT = {"data": "pairs.jsonl", "model": "models/gpt2", "eval": 0.1, "batch_size": 4, "lr": 1e-3, **_SHORT}
# The engine, its options, the stage to stop in, and what to predict.
CASES = {
    "classify": (
        "finetune",
        {"data": "reviews.csv", "model": "models/bert", "batch_size": 4, "grad_accum": 2, "lr": 2e-3, **_SHORT}
        | {"trainer_arg": {"max_grad_norm": 0.5, "label_smoothing_factor": 0.1, "adam_beta1": 0.8}},
        "train",
        ["the soup was fine"],
    ),
    "lora": (
        "finetune",
        {"data": "fables.txt", "task": "lm", "model": "models/gpt2", "block_size": 16, "lora": 2, "lr": 1e-2, **_SHORT},
        "train",
        ["The fox"],
    ),
    "dpo": ("rlhf", _CHAT | {"stages": "sft,dpo"}, "dpo", ["How?"]),
    "ppo": (
        "rlhf",
        _CHAT | {"stages": "rm,ppo", "max_new_tokens": 4, "ppo_max_steps": 8},
        "ppo",
        ["How?"],
    ),
    "caption": (
        "caption",
        {"data": "captions.csv", "encoder": "models/resnet", "image_size": 64, "embed_size": 8, "hidden_size": 8}
        | {"batch_size": 4, "eval": 0.2, **_SHORT},
        "train",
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
        "clicks.csv",
    ),
    "translate": (
        "nmt_compress",
        {"data": "phrases.csv", "src": "en", "tgt": "de", "model": "models/marian", "batch_tokens": 100, "lr": 3e-3}
        | {"compress": "prune:0.5+int8", "recovery_steps": 4, "num_beams": 1, "eval": 0.05, **_SHORT},
        "base",
        ["The dog sees the cat."],
    ),
}


# As a notebook's cell would define them, so that they are stored by value.
_CELL = """
def agreement(truth, prediction):
    return float((truth == prediction).mean())

def letter_e(replies):
    return [reply.count("e") for reply in replies]
"""


def cases_of(commit):
    if commit == COMMITS[0]:
        return CASES
    exec(compile(_CELL, "<cell>", "exec"), functions := {"__name__": "__main__"})
    scored = {"data": "reviews.csv", "model": "models/bert", "batch_size": 4, "metric": functions["agreement"]}
    rewarded = {"stages": "grpo", "reward": functions["letter_e"], "lora": 2, "generations": 2, "max_new_tokens": 4}
    return CASES | {
        "metric": ("finetune", scored | _SHORT, "train", ["the soup was fine"]),
        "grpo": ("rlhf", _CHAT | rewarded, "grpo", ["How?"]),
    }


def archive_of(commit):
    return Path(__file__).parents[1] / "fixtures" / f"released-{commit}.tar.xz"


def unpack_inputs(folder):
    with tarfile.open(archive_of(COMMITS[0])) as archive:
        inputs = [member for member in archive if member.name.partition("/")[0] not in RESULTS]
        archive.extractall(folder, inputs, filter="data")


def unpack(folder, commit=COMMITS[0]):
    """Returns what each finished run predicted."""
    unpack_inputs(folder)
    with tarfile.open(archive_of(commit)) as archive:
        archive.extractall(folder, filter="data")
    for path in Path(folder).rglob("*.json"):
        if ROOT in (text := path.read_text()):
            path.write_text(text.replace(ROOT, str(Path(folder).absolute())))
    return json.loads(Path(folder, "answers.json").read_text())
