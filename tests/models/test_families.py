"""Every family through every task and stage that applies to it, from a bf16 checkpoint: in full, and as QLoRA."""

from pathlib import Path

import families
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import easy
from in_process import InProcess

from nbtrain.data import samples, snapshots
from nbtrain.data.sources import to_source
from nbtrain.models.loading import default_lr
from nbtrain.models.tokenizers import length_limit, load_tokenizer
from nbtrain.training.losses import TokenScorer

SHORT = {"max_steps": 4, "eval_every": 4, "warmup": 0, "batch_size": 8, "eval": 0.1}
PAIRS = pd.DataFrame(
    {"prompt": [f"Why {n}?" for n in range(40)], "chosen": "The fox was hungry.", "rejected": "No idea."}
)
TASKS = {
    "classify": ("SequenceClassification", lambda: easy(rows=40)),
    "regress": ("SequenceClassification", lambda: easy((1.5, 4.0), rows=40)),
    "ner": ("TokenClassification", lambda: samples.make("trips")[:40]),
    "lm": ("CausalLM", lambda: samples.make("fables")[:20]),
    "mlm": ("MaskedLM", lambda: samples.make("fables")[:20]),
}


def applies(family, task):
    is_language = {"lm": family in families.CAUSAL, "mlm": family in families.ENCODERS}.get(task, True)
    known = getattr(transformers, f"AutoModelFor{TASKS[task][0]}")._model_mapping
    return is_language and transformers.CONFIG_MAPPING[family] in known


@pytest.mark.matrix("llama", "t5", "modernbert")
@pytest.mark.parametrize("family", families.ALL)
def test_each_task_trains_and_predicts_as_it_was_evaluated(family):
    model = families.build(family, "model", torch.bfloat16)
    # Every other task is trained in full, and which half that is changes from family to family.
    for number, task in enumerate((task for task in TASKS if applies(family, task)), list(families.ALL).index(family)):
        data, how = TASKS[task][1](), {"quantize": "4bit", "lr": 1e-2} if number % 2 else {"lr": 2e-3}
        given = {"data": data, "task": task, "model": model, "best_by": "loss", **SHORT, **how}
        given |= {"block_size": 16} if task in ("lm", "mlm") else {}
        # So few steps need not help on other rows, but they must on those that they learn from.
        done = InProcess("finetune", given | {"eval": data, "batch_size": 40, "lr": how["lr"] / 4}, task).train()
        assert "could not be drawn" not in done.said("warning"), task
        before, after = done.curve("loss").values()
        assert after < before, task
        predictor = done.predictor()
        if task not in ("lm", "mlm"):
            held = data.loc[snapshots.load(Path(task, "train/eval_rows.parquet")).index]
            assert predictor.evaluate(to_source(held))["loss"] == pytest.approx(after, rel=1e-3), task
        vectors = predictor.embed(to_source(["the fox", "the soup was fine"]))
        assert np.isfinite(vectors).all() and not np.allclose(*vectors), task


@pytest.mark.matrix("llama")
@pytest.mark.parametrize("family", families.CAUSAL)
def test_each_stage_trains(family):
    model = families.build(family, "model", torch.bfloat16)
    ways = [{"quantize": "4bit", "sft_lr": 1e-2}, {"sft_lr": 2e-3}][
        :: 1 if list(families.CAUSAL).index(family) % 2 else -1
    ]
    given = {"data": PAIRS, "model": model, **SHORT, "max_steps": 2, "eval_every": 2}
    done = InProcess("rlhf", given | ways[0] | {"max_new_tokens": 3, "rm_lr": 1e-2}, "ppo").train()
    assert done.metrics["sft_perplexity"] < done.metrics["sft_perplexity_before"]
    assert done.metrics["rm_accuracy"] == 1
    assert done.curve("kl", "ppo")[0] == pytest.approx(0, abs=1e-4)
    better, worse = done.predictor("rm", "reward").score(["Why?"] * 2, ["The fox was hungry.", "No idea."])
    assert better > worse
    assert "could not be drawn" not in done.said("warning")

    done = InProcess("rlhf", given | ways[1] | {"stages": "sft,dpo", "dpo_lr": 1e-3}, "dpo").train()
    assert done.metrics["dpo_accuracy"] == 1
    assert len(done.predictor("dpo", "actor").generate(["Why?"], max_new_tokens=3)) == 1


@pytest.mark.parametrize("family", families.ENCODERS)
def test_an_encoder_is_a_reward_model(family):
    given = {"data": PAIRS, "model": families.build("llama", "actor"), "stages": "rm", "lr": 1e-2, "lora": 2, **SHORT}
    done = InProcess("rlhf", given | {"rm_model": families.build(family, "model", torch.bfloat16)}).train()
    assert done.metrics["rm_accuracy"] == 1


@pytest.mark.parametrize("family", families.CAUSAL)
def test_the_chunked_loss_serves_the_family(family):
    torch.manual_seed(0)
    model = families.auto_class(family).from_config(families.config(family)).eval()
    ids = torch.randint(5, 600, (2, 20))
    inputs, weights, scorer = {"input_ids": ids}, [model.get_input_embeddings().weight], TokenScorer(model)
    plain = model(**inputs).logits.log_softmax(-1).gather(2, ids[..., None]).sum()
    expected = torch.autograd.grad(plain, weights)
    assert scorer.chunked
    for ours in (-scorer.summed_loss(model, inputs, ids), scorer.log_probabilities(model, inputs, ids)[0].sum()):
        torch.testing.assert_close(ours, plain)
        torch.testing.assert_close(torch.autograd.grad(ours, weights), expected, atol=1e-4, rtol=1e-4)


def test_a_nested_configuration_gives_the_rate_and_the_length():
    nested = families.config("gemma3", text_config={"hidden_size": 2560, "max_position_embeddings": 999})
    assert default_lr(nested, lora=False) == 1.5e-5
    assert length_limit(nested, load_tokenizer(families.build("llama", "model"), False)) == 999
