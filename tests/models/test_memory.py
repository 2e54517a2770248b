"""The memory plan, what a launch does with it, and what a step does when memory runs out all the same."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import families
import pandas as pd
import pytest
import torch
import transformers
from helpers import easy, usual_difference, without_dropout
from in_process import InProcess, finetune

import nbtrain
from nbtrain import InputError
from nbtrain.data import samples
from nbtrain.engines.finetune.train import FinetuneObjective
from nbtrain.engines.rlhf.train.ppo import PpoObjective
from nbtrain.models import memory
from nbtrain.models.memory import Sizes

PAIRS = pd.DataFrame({"prompt": [f"Why {n}?" for n in range(40)], "chosen": "The fox.", "rejected": "No idea."})
LOSSES = {objective: objective.summed_loss for objective in (FinetuneObjective, PpoObjective)}
SHORT = {"max_steps": 6, "eval_every": 6, "lr": 1e-3, "best_by": "loss"}


@pytest.fixture
def seven_billion(llama):
    """A folder with the configuration of Llama 2 7B, whose weights nobody could load."""
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained("7b")
    transformers.LlamaConfig(dtype="bfloat16", max_position_embeddings=4096).save_pretrained("7b")
    Path("7b/model.safetensors").write_text("not to be read")
    return "7b"


@pytest.mark.parametrize("family", [*families.ALL, "gpt2", "gpt_neox", "distilbert", "bert", "albert", "qwen2_moe"])
def test_the_count_of_weights_is_near_that_of_the_familys_usual_size(family):
    config = transformers.AutoConfig.for_model(family)
    kind = families.auto_class(family) if family in families.ALL else transformers.AutoModel
    with torch.device("meta"):
        real = (transformers.AutoModelForCausalLM if family in ("gpt_neox", "qwen2_moe") else kind).from_config(config)
    sizes = Sizes.of(json.loads(config.to_json_string()))
    assert sizes.parameters == pytest.approx(real.num_parameters(), rel=0.1)


@pytest.mark.wide
def test_the_check_plans_without_weights_and_names_what_would_fit(seven_billion):
    given = {"data": samples.make("fables"), "task": "lm", "model": seven_billion, "block_size": 512, "memory": "16GB"}
    report = nbtrain.finetune(check=True, **given)
    assert list(report.memory) == ["weights", "optimizer", "activations", "total", "available"]
    assert report.memory["weights"] == pytest.approx(4 * 6.738e9, rel=0.01)
    assert report.memory["optimizer"] == 3 * report.memory["weights"] and report.memory["available"] == 16e9
    assert "This does not fit" in repr(report) and "27.0 GB" in report._repr_html_()

    with pytest.raises(InputError, match=r"does not fit(.|\n)*\n%finetune DATA .*--memory 16GB --quantize 8bit$"):
        nbtrain.finetune(**given)
    assert nbtrain.runs().empty

    report = nbtrain.rlhf(PAIRS, check=True, model=seven_billion, quantize="4bit", memory="16GiB", stages="sft,dpo")
    assert 3.5e9 < report.memory["weights"] < 4.5e9 and report.memory["total"] < 16 * 2**30
    assert "It fits" in repr(report)
    given = {"model": seven_billion, "quantize": "4bit", "memory": "8GB", "reward": lambda replies: [0] * len(replies)}
    assert "fits is --generations 4" in nbtrain.rlhf(PAIRS[["prompt"]], check=True, stages="grpo", **given).warnings[0]


def test_a_worker_refuses_before_it_reads_a_weight(seven_billion):
    with pytest.raises(InputError, match=r"the sft stage needs at least .* --quantize 4bit"):
        InProcess("rlhf", {"data": PAIRS, "model": seven_billion, "memory": "8GB", "stages": "sft"}).train()


@pytest.mark.wide
def test_a_launch_splits_the_batch_and_then_checkpoints_without_changing_the_result(llama, monkeypatch):
    monkeypatch.setitem(memory.LIBRARIES, "cpu", 0)
    monkeypatch.setattr(memory, "_EVALUATION_TOKENS", 1)
    given = {"data": samples.make("fables")[:200], "task": "lm", "model": llama, "block_size": 256, **SHORT}
    sizes, usual = [], FinetuneObjective.batch
    monkeypatch.setattr(
        FinetuneObjective, "batch", lambda own, rows, step: sizes.append(len(rows)) or usual(own, rows, step)
    )
    whole = finetune(folder="whole", precision="fp32", **given)
    assert max(sizes) == 8 and "To fit" not in whole.said("note")
    for limit, said in (("12MB", "passes of 2 rows in place of 8,"), ("4.8MB", "and gradient checkpointing")):
        sizes.clear()
        split = finetune(folder=limit, memory=limit, precision="fp32", compile="off", **given)
        assert said in split.said("note") and max(sizes) <= 2
        assert usual_difference(whole.model(), split.model()) < 1e-6


def test_checking_the_fast_paths_keeps_no_more_activations_than_a_step(llama, monkeypatch):
    kept = []

    def summed_loss(own, model, batch):
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(kept.pop() + 1) or one, lambda one: one):
            return LOSSES[FinetuneObjective](own, model, batch)

    monkeypatch.setattr(FinetuneObjective, "summed_loss", summed_loss)
    done = finetune(easy(), task="lm", line_by_line=True, model=llama, gradient_checkpointing=True, max_steps=1)
    assert "in use (--compile): packed" in done.said("note")
    assert len(kept) > 2 and max(kept) < 1.5 * kept[-1]


def limit_passes(monkeypatch, objective, fits):
    """Memory runs out in the backward pass, when some gradients have already been added."""

    def summed_loss(own, model, batch):
        def refuse(gradient):
            hook.remove()
            raise torch.OutOfMemoryError

        if not fits(own, batch):
            hook = next(weight for weight in model.parameters() if weight.requires_grad).register_hook(refuse)
        return LOSSES[objective](own, model, batch)

    monkeypatch.setattr(objective, "summed_loss", summed_loss)


@pytest.mark.wide
def test_a_step_that_runs_out_is_redone_in_smaller_passes(bert, monkeypatch):
    given = {"data": easy(), "model": without_dropout(bert, "still"), "compile": "off", **SHORT}
    whole = finetune(folder="whole", **given)
    limit_passes(monkeypatch, FinetuneObjective, lambda own, batch: batch["input_ids"].numel() < 100)
    split = finetune(folder="split", **given)
    assert "Step 1 ran out of memory, so it is redone in passes of 16 rows" in split.said("note")
    assert usual_difference(whole.model(), split.model()) < 1e-6
    assert split.curve("train_loss") == pytest.approx(whole.curve("train_loss"), rel=1e-4)

    limit_passes(monkeypatch, FinetuneObjective, lambda own, batch: own.model.is_gradient_checkpointing)
    assert "redone with gradient checkpointing" in finetune(
        folder="last", **given | {"max_steps": 1, "batch_size": 2}
    ).said("note")
    limit_passes(monkeypatch, FinetuneObjective, lambda own, batch: False)
    with pytest.raises(InputError, match=r"even with one row at a time.*--quantize 4bit"):
        finetune(folder="never", **given | {"batch_size": 2})


def test_ppo_splits_a_step_without_sampling_it_again(llama, monkeypatch):
    calls = []
    given = {
        "data": PAIRS[["prompt"]],
        "model": llama,
        "max_steps": 2,
        "batch_size": 8,
        "max_new_tokens": 4,
        "lr": 1e-3,
    }
    given["reward"] = lambda replies: calls.append(1) or [len(reply) / 10 for reply in replies]
    whole, asked = InProcess("rlhf", given, "whole").train(), len(calls)
    limit_passes(monkeypatch, PpoObjective, lambda own, batch: len(batch["mask"]) <= 2)
    split = InProcess("rlhf", given, "split").train()
    assert "passes of 2 rows" in split.said("note") and len(calls) == 2 * asked
    assert usual_difference(whole.model("ppo", "actor"), split.model("ppo", "actor")) < 1e-5


_UNDER_A_CAP = """
import resource, sys
import pandas as pd, psutil
from helpers import usual_difference
from in_process import finetune
from nbtrain.data import limits

data = pd.DataFrame({"text": ["the fox", "a hare"] * 48 + ["the soup was fine " * 60] * 32, "label": ["a", "b"] * 64})
given = {"data": data, "model": sys.argv[1], "eval": data[:2], "max_steps": 4, "eval_every": 4, "max_length": 256}
given["keep_overlap"] = True
finetune(folder="warm", **given | {"max_length": 4})
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 150_000_000, -1))
planned = finetune(folder="planned", **given)
mistaken = finetune(folder="mistaken", memory=int(sys.argv[2]), **given)
resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))
whole = finetune(folder="whole", **given)
print(planned.said("note"), mistaken.said("note"))
print(max(usual_difference(whole.model(), other.model()) for other in (planned, mistaken)))
"""


@pytest.mark.wide
@pytest.mark.skipif(sys.platform != "linux" or resource.getrlimit(resource.RLIMIT_DATA)[1] > 0, reason="needs a cap")
def test_a_run_under_a_real_cap_ends_with_the_weights_of_an_uncapped_one(monkeypatch):
    """Once it is planned for, and once the plan is told of more memory than there is."""
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    model = families.build("llama", "model", intermediate_size=1024)
    child = subprocess.run([sys.executable, "-c", _UNDER_A_CAP, model, "1500000000"], capture_output=True, text=True)
    assert not child.returncode, child.stderr
    notes, difference = child.stdout.splitlines()[-2:]
    assert "To fit in" in notes and "A trial of the longest batch ran out of memory" in notes
    assert float(difference) < 1e-6


@pytest.mark.parametrize(("typed", "size"), [("16GB", 16e9), ("1.5 GiB", 1.5 * 2**30), ("500m", 5e8), (16e9, 16e9)])
def test_sizes_are_read_with_their_units(typed, size):
    from nbtrain.core.options import Size

    assert Size().convert(typed) == size
    with pytest.raises(ValueError, match="with its unit"):
        Size().convert(16)
