"""Every task, stage and PyTorch engine trains, resumes, predicts and exports on the GPU, in this process."""

from functools import partial
from pathlib import Path

import families
import pytest
import torch
import vision_models
from exported import record_of
from helpers import easy, largest_difference
from in_process import serve_here, train_here

import nbtrain
from nbtrain.data import samples
from nbtrain.export.check import differs
from nbtrain.export.exporter import GREEDY
from nbtrain.kernels_support.execution import launch

pytestmark = pytest.mark.gpu

BF16, QLORA, LORA = {"dtype": torch.bfloat16}, {"quantize": "4bit", "lr": 1e-2}, {"lora": 4, "lr": 1e-2}
STEPS = {"max_steps": 8, "eval_every": 8, "lr": 3e-3, "batch_size": 4, "eval": 0.1, "device": "cuda"}


def sample(name, rows=40):
    return lambda: samples.make(name)[:rows]


def fables():
    return samples.make("fables")[:30][["text"]]


def rated():
    pairs = samples.make("preferences")[:20]
    long = pairs.melt("prompt", ["chosen", "rejected"], "label", "completion")
    return long.assign(label=long["label"] == "chosen")


def prompts():
    return samples.make("preferences")[:30][["prompt"]]


def count_of_e(completions, **_):
    return [text.count("e") / 5 for text in completions]


ONLINE = {"reward": count_of_e, "max_new_tokens": 5, "max_steps": 3, "kl_coef": 0.05}
TRANSLATION = {
    "batch_size": None,
    "batch_tokens": 100,
    "num_beams": 1,
    "src": "en",
    "tgt": "de",
    "eval": 0.05,
    "recovery_steps": 4,
}
SMALL = {"embed_size": 8, "hidden_size": 16, "image_size": 64}
CASES = {
    "classify": (
        "finetune",
        "bert",
        {},
        easy,
        {"folds": 3, "eval": None, "batch_size": 16, "lr": 3e-3, "max_steps": 80, "eval_every": 20},
    ),
    "classify with 8 bits": ("finetune", "mistral", BF16, easy, {"quantize": "8bit", "batch_size": 32}),
    "multilabel": ("finetune", "modernbert", {}, sample("mentions", 100), {"lr": 1e-3, "batch_size": 32}),
    "regress": (
        "finetune",
        "deberta-v2",
        {},
        partial(easy, (1.5, 4.5)),
        {"task": "regress", "batch_size": 32, "max_steps": 24, **LORA},
    ),
    "ner": ("finetune", "bert", {}, sample("trips"), {}),
    "qa": ("finetune", "bert", {}, sample("questions"), {}),
    "embed": ("finetune", "bert", {}, sample("searches"), {"task": "embed"}),
    "embed with 4 bits": ("finetune", "xlm-roberta", {}, sample("searches"), {"task": "embed", **QLORA}),
    "mlm": ("finetune", "bert", {}, fables, {"task": "mlm"}),
    "lm": ("finetune", "gpt2", {}, fables, {"task": "lm", "block_size": 32}),
    "lm with LoRA": ("finetune", "gemma3_text", BF16, fables, {"task": "lm", "block_size": 32, **LORA}),
    "seq2seq": ("finetune", "t5", {}, sample("summaries", 20), {"task": "seq2seq", "max_target_length": 6}),
    "seq2seq with 4 bits": (
        *("finetune", "bart", {}, sample("summaries", 20)),
        {"task": "seq2seq", "max_target_length": 6, **QLORA},
    ),
    "sft": ("rlhf", "qwen3", BF16, sample("preferences"), {"stages": "sft", **QLORA}),
    "rm": ("rlhf", "llama", {}, sample("preferences"), {"stages": "rm"}),
    "dpo": ("rlhf", "gemma2", BF16, sample("preferences", 80), {"stages": "dpo", "lr": 1e-3, "max_steps": 16}),
    "kto": ("rlhf", "llama", BF16, rated, {"stages": "kto", **LORA}),
    "ppo": ("rlhf", "gpt2", {}, prompts, {"stages": "ppo", **ONLINE}),
    "ppo with a reward model": (
        *("rlhf", "llama", BF16, sample("preferences")),
        {"stages": "rm,ppo", **ONLINE, "reward": None, **LORA},
    ),
    "grpo": ("rlhf", "qwen2", BF16, prompts, {"stages": "grpo", "generations": 3, **ONLINE}),
    "caption with an LSTM": ("caption", "resnet", {}, lambda: "sample:scenes", {"limit": 20, **SMALL}),
    "caption": ("caption", vision_models.smolvlm, {}, lambda: "sample:scenes", {"limit": 20, "max_length": 8}),
    "caption with 4 bits": (
        *("caption", vision_models.gemma3, BF16, lambda: "sample:scenes"),
        {"limit": 20, "max_length": 8, **QLORA},
    ),
    "translate": (
        *("nmt_compress", "t5", {}, sample("phrases", 60)),
        {"compress": "codes:4x4+prune:0.5,distill:1+int8", **TRANSLATION},
    ),
}


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    """On the pretend GPU, the samples for the panel would take most of the time."""
    monkeypatch.setitem(GREEDY, "max_new_tokens", 5)
    for name in (
        *("finetune.heads.language._SHOWN_TOKENS", "finetune.heads.language._GUESSED_TOKENS"),
        *("rlhf.views._NEW_TOKENS", "rlhf.views._LONGEST_REPLY"),
    ):
        monkeypatch.setattr(f"nbtrain.engines.{name}", 4)
    monkeypatch.setattr("nbtrain.engines.nmt_compress.train.compare._ROUNDS", 1)


def starting_model(family, stored, request):
    if family in ("bert", "gpt2", "resnet"):
        return {"encoder" if family == "resnet" else "model": request.getfixturevalue(family)}
    if callable(family):
        return {"model": vision_models.saved(family, Path("start").absolute(), **stored)}
    return {"model": families.build(family, "start", **stored)}


def models_of(run):
    return sorted(path for path in run.path.glob("stages/*/models/*") if any(path.rglob("*.safetensors")))


def assert_learned(history):
    """Some steps of PPO or GRPO on random weights need not raise the reward, but they do move the model."""
    last = history[history["stage"] == history["stage"].iloc[-1]]
    stage = last["stage"].iloc[0]
    if stage == "kto":  # Its reference is scored once, in other batches, which round differently in 16 bits.
        assert last["train_kl"].dropna().iloc[0] < 0.01
    if stage in ("ppo", "grpo"):
        assert last["train_kl"].dropna().iloc[0] == 0 < last["grad_norm"].max()
    else:
        first = history[history["stage"] == history["stage"].iloc[0]]
        losses = first["loss"].dropna() if first["loss"].count() > 1 else first["train_loss"].dropna()
        assert losses.iloc[1:].min() < losses.iloc[0]


@pytest.mark.parametrize("case", CASES)
def test_it_trains_resumes_predicts_and_exports(case, request, monkeypatch, capsys, has_bf16):
    engine, family, stored, data, changes = CASES[case]
    options = STEPS | starting_model(family, stored, request) | changes
    start = partial(getattr(nbtrain, engine), data(), **{name: one for name, one in options.items() if one is not None})
    request.addfinalizer(serve_here(monkeypatch, "cuda"))

    monkeypatch.setattr(launch, "_start", partial(train_here, device="cuda"))
    unbroken = start()
    assert_learned(unbroken.history)
    overflows = family in ("t5", "gemma2", "gemma3_text", vision_models.gemma3)
    assert unbroken.options["precision"] == ("bf16" if has_bf16 else "fp32" if overflows else "fp16")

    monkeypatch.setattr(launch, "_start", partial(train_here, device="cuda", stop_after=2))
    run = start(fresh=True)
    assert run.status == "stopped"
    while run.status == "stopped":
        run.resume()
    assert models_of(run)
    for ours, theirs in zip(models_of(run), models_of(unbroken), strict=True):
        assert largest_difference(ours, theirs) < 1e-3

    answers = run.predictions if engine != "rlhf" else run.predict(samples.make("preferences")[:2])
    assert len(answers)
    for format in [None, "adapter"] if options.get("lora") or options.get("quantize") else [None]:
        variant = "actor" if "ppo" in case else None
        folder = run.export(f"export-{format}", format=format, variant=variant, check_rows=2)
        for part in record_of(folder).get("parts", [""]):
            [check] = record_of(folder / part)["checks"]
            assert check.get("rows") and not differs(check), capsys.readouterr().err
