"""GRPO and KTO: their arithmetic, the layout that they share, and each stage in-process on tiny models."""

import json
from pathlib import Path

import families
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from exported import record_of
from helpers import largest_difference, usual_difference
from in_process import InProcess, finished_run, serve_here

from nbtrain.data import samples, snapshots
from nbtrain.engines.rlhf.model import Policy, longest_joined
from nbtrain.engines.rlhf.train import kto, online
from nbtrain.engines.rlhf.train.grpo import GrpoObjective, group_advantages
from nbtrain.training.context import Stopped
from nbtrain.training.layout import lay_out

# Which letter pays depends on the row, so only a reward that gets the right row's column can teach it.
LETTERS = pd.DataFrame(
    [(f"Tale {n} of the {animal}", letter) for n in range(40) for animal, letter in (("fox", "e"), ("owl", "o"))],
    columns=["prompt", "letter"],
)
QUICK = {"stages": "grpo", "max_new_tokens": 3, "batch_size": 4, "eval": 0.2}
RATED = pd.DataFrame(
    [
        (prompt, *(("Gladly, here you are.", True) if n % 3 else ("No idea.", False)))
        for n, prompt in enumerate(samples.make("preferences")["prompt"][:150])
    ],
    columns=["prompt", "completion", "label"],
)


def rlhf(data, folder="work", **options):
    return InProcess("rlhf", {"data": data, **options}, folder).train()


def opens_with(replies, letter):
    return [float(wanted in reply[:3]) for reply, wanted in zip(replies, letter, strict=True)]


def brevity(completions, log_metric, **_):
    log_metric("replies", len(completions))
    return [-len(text) / 10 for text in completions]


def test_advantages_and_losses_match_worked_examples():
    assert group_advantages(np.array([1, 0, np.nan, 0, 0])) == pytest.approx([1.5, -0.5, 0, -0.5, -0.5], rel=1e-3)
    assert not group_advantages(np.full(3, 0.1)).any()
    log_p, old, reference = torch.tensor([[[0.4, 0.9]], [[0.2, 0.1]], [[0.8, 0.1]]]).log()
    assert online.kl_loss(log_p, old, reference, torch.tensor([[1.0, 0]])) == pytest.approx(2 * (1 - np.log(2)))
    losses = kto.row_losses(torch.tensor([12.0, 12]), torch.tensor([True, False]), 2.0, 0.1)
    assert losses.tolist() == pytest.approx([0.268941, 0.731059], abs=1e-6)
    assert [kto.class_weights(*counts) for counts in [(10, 40), (12, 10), (40, 10)]] == [(4, 1), (1, 1), (1, 3)]


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma2", "opt", "qwen3_5_text"])
def test_a_tree_of_episodes_has_the_scores_and_gradients_of_each_apart(family):
    prompts = [[3, 4, 5, 6]] * 4 + [[3, 4, 7], [3, 4, 5], [9]]
    replies = [[10, 11, 12], [10, 11, 12], [10, 11, 13, 14], [15], [10, 2], [6, 10], [2]]
    model = transformers.AutoModelForCausalLM.from_config(families.config(family)).eval()
    batch, weights = lay_out(prompts, replies, 1, longest_joined(model)), torch.randn(len(prompts))
    rows = {"qwen3_5_text": 7, "gemma2": 7, "mistral": 2}.get(family, 1)
    assert len(batch["input_ids"]) == rows
    assert rows > 1 or batch["input_ids"].shape[1] == 13  # They have 30 positions apart.
    together = Policy(model, None, None, 1.0)(batch)["log_p"].sum(1)
    apart = torch.stack(
        [
            model(torch.tensor([asked + said]))
            .logits[0, len(asked) - 1 :]
            .log_softmax(-1)[range(len(said)), said]
            .sum()
            for asked, said in zip(prompts, replies, strict=True)
        ]
    )
    torch.testing.assert_close(together, apart, atol=1e-4, rtol=0)
    table = model.get_input_embeddings().weight
    gradients = [torch.autograd.grad(side @ weights, table)[0] for side in (together, apart)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_grpo_learns_from_a_column_and_shows_what_it_learned(gpt2):
    given = {"reward": [opens_with, brevity], "reward_weights": "1,0.1", "test": LETTERS[70:], "patience": 0}
    done = rlhf(LETTERS[:70], model=gpt2, lr=2e-3, max_steps=200, eval_every=50, **given, **QUICK)
    metrics = done.metrics
    assert min(metrics["reward_opens_with"], metrics["test_reward_opens_with"]) > 0.85
    assert done.curve("reward_opens_with")[0] < 0.7
    assert metrics["reward_after"] == pytest.approx(metrics["reward_opens_with"] + 0.1 * metrics["reward_brevity"])
    assert done.curve("train_reward_brevity")[1] < 0
    assert done.curve("train_logged_replies")[1] == 32
    rows = snapshots.load(Path("work/grpo/predictions.parquet"))
    assert rows["letter"].equals(LETTERS["letter"][rows.index])
    assert rows["reward_opens_with"].tolist() == opens_with(rows["prediction"], rows["letter"])
    assert json.loads(Path("work/grpo/eval.jsonl").read_text().splitlines()[0]).keys() == {"prompt", "letter"}
    first, *_, last = (view["tables"] for view in done.views("samples"))
    assert first[0]["title"] == last[0]["title"]
    group = pd.DataFrame(first[0]["rows"], columns=first[0]["columns"])
    assert list(group) == ["reply", "reward", "reward_opens_with", "reward_brevity", "advantage"]
    assert group["advantage"].tolist() == pytest.approx(group_advantages(group["reward"].to_numpy()))
    assert (len(group), last[-1]["columns"]) == (8, ["prompt", "start", "grpo"])


def test_a_step_is_the_same_however_it_is_cut_and_whatever_it_skips(llama, monkeypatch):
    def sparse(replies, letter):
        return [
            None if "a" in reply else score for reply, score in zip(replies, opens_with(replies, letter), strict=True)
        ]

    given = QUICK | {"model": llama, "reward": sparse, "max_steps": 3, "lr": 1e-3, "generations": 3}
    whole = rlhf(LETTERS, "whole", **given)
    assert 0 < np.mean(list(whole.curve("train_equal_groups").values())) < 1

    def unskipped(objective, rows, step):
        batch = objective.training_batch(objective.episodes_of(rows), ["advantages"], step)
        return batch, float(batch["mask"].sum())

    monkeypatch.setattr(GrpoObjective, "batch", unskipped)
    cut = rlhf(LETTERS, "cut", **given | {"batch_size": 1, "grad_accum": 4})
    assert cut.curve("grad_norm") == pytest.approx(whole.curve("grad_norm"), rel=1e-3)
    assert usual_difference(*(run.model("grpo", "actor") for run in (whole, cut))) < 1e-5


@pytest.mark.parametrize("stage", ["grpo", "kto"])
def test_they_resume_exactly_with_lora(stage, llama):
    given = {"data": RATED[:60], "stages": "kto", "batch_size": 4}
    if stage == "grpo":
        given = QUICK | {"data": LETTERS, "reward": brevity, "kl_coef": 0.1, "grpo_passes": 2}
    given |= {"model": llama, "lora": 2, "max_steps": 6, "lr": 1e-2, "eval_every": 6}
    unbroken, broken = InProcess("rlhf", given, "unbroken").train(), InProcess("rlhf", given, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=3)
    assert broken.train().curve("train_loss") == unbroken.curve("train_loss")
    folders = [next(Path(run.folder, stage).glob("checkpoints/*/models/actor/adapter")) for run in (unbroken, broken)]
    assert largest_difference(*folders) < 1e-7
    assert unbroken.curve("train_kl")[1] == pytest.approx(0, abs=1e-4)
    assert stage == "kto" or unbroken.curve("train_kl")[6] > 1e-3


@pytest.mark.parametrize(
    ("stage", "reward", "warning"),
    [
        ("grpo", lambda replies: [0] * len(replies), "were all equal (0), so nothing can be learned"),
        ("grpo", lambda replies, letter: list(map(ord, letter)), "all rewards for one prompt were equal"),
        ("ppo", lambda replies: [1] * len(replies), "were all equal (1)"),
        ("grpo", opens_with, "were cut off at 3 tokens"),
    ],
)
def test_a_run_that_cannot_learn_is_told_so_early(stage, reward, warning, gpt2):
    done = rlhf(LETTERS, model=gpt2, reward=reward, max_steps=4, eval_every=4, **QUICK | {"stages": stage})
    assert [event["step"] for event in done.events if warning in event.get("text", "")] in ([2], [3])
    assert ("equal" in done.said("warning")) == ("equal" in warning)


def test_ppo_takes_columns_and_rows_without_a_reward(gpt2):
    def foxes_only(completions, letter, **_):
        return [text.count("e") if wanted == "e" else None for text, wanted in zip(completions, letter, strict=True)]

    given = QUICK | {"stages": "ppo", "batch_size": 1, "grad_accum": 8}
    done = rlhf(LETTERS, model=gpt2, reward=foxes_only, max_steps=2, eval_every=2, **given)
    rows = snapshots.load(Path("work/ppo/predictions.parquet"))
    foxes = rows[rows["letter"] == "e"]
    assert rows["score"].dropna().to_dict() == foxes["prediction"].str.count("e").to_dict()
    assert done.metrics["reward_after"] == pytest.approx(foxes["score"].mean())
    assert 0 < sum(done.curve("grad_norm").values()) < np.inf


def test_kto_learns_from_thumbs_and_leaves_out_rows_without_one(gpt2):
    data = RATED.assign(label=[None, None, *RATED["label"][2:]])
    given = {"model": gpt2, "stages": "kto", "lr": 2e-3, "eval": 0.2, "eval_every": 99}
    done = rlhf(data[:120], test=data[120:], **given)
    assert min(done.metrics["kto_accuracy"], done.metrics["test_kto_accuracy"]) > 0.95
    assert done.metrics["train_rows"] + done.metrics["eval_rows"] == 118
    assert done.curve("loss")[0] == 0.5 > max(done.curve("loss").items())[1] + 0.1
    cut = rlhf(data[:120], "cut", batch_size=2, grad_accum=4, **given)
    assert cut.curve("train_loss") == pytest.approx(done.curve("train_loss"), abs=1e-3)


def test_kto_warns_when_good_replies_sink_with_the_bad(gpt2):
    given = {"model": gpt2, "stages": "kto", "eval": 0.2, "eval_every": 99, "kto_beta": 1}
    mostly_bad = RATED[:60].assign(label=[True, False, False] * 20)
    assert "lower --kto-lr" in rlhf(mostly_bad, lr=1.0, **given).said("warning")
    assert "lower --kto-lr" not in rlhf(mostly_bad, "gentle", lr=1e-5, **given).said("warning")


def test_kto_takes_pairs_apart(gpt2):
    pairs = samples.make("preferences")[:60].assign(rejected="No idea.")
    done = rlhf(pairs, model=gpt2, stages="kto", lr=2e-3, eval=0.2, eval_every=99)
    assert (done.metrics["train_rows"] + done.metrics["eval_rows"], done.metrics["kto_accuracy"]) == (120, 1)


def test_an_export_of_a_quantised_run_earns_the_runs_reward(llama, monkeypatch):
    def size(replies):
        return [sum(map(ord, reply)) for reply in replies]

    serve_here(monkeypatch)
    given = {"model": llama, "stages": "grpo", "quantize": "4bit", "max_steps": 3, "max_new_tokens": 4, "lr": 1e-2}
    given |= {"generations": 2, "batch_size": 2, "reward": [size, lambda replies: [None] * len(replies)]}
    run = finished_run("runs", "rlhf", samples.make("sums")[:60], **given).trust()
    assert "has given None for all 12 replies" in rlhf(samples.make("sums")[:60], **given).said("warning")
    [check] = record_of(run.export("out", variant="actor"))["checks"]
    assert (check["metric"], check["export"]) == ("reward", check["run"])


@pytest.mark.wide
@pytest.mark.parametrize(
    "given",
    [
        {"stages": "grpo", "grpo_passes": 2},
        {"stages": "grpo", "lora": 4},
        {"stages": "ppo", "ppo_passes": 2},
        {"stages": "ppo", "lora": 4},
    ],
    ids=str,
)
def test_in_bf16_a_model_that_has_not_moved_is_never_clipped_and_has_no_kl(given):
    """Pythia is stored in fp16, and its logits are so large that two ways of rounding them disagree widely."""
    options = {"model": "EleutherAI/pythia-14m", "reward": brevity, "kl_coef": 0.1, "max_new_tokens": 12}
    still = {"precision": "bf16", "lr": 1e-30, "max_steps": 2, "batch_size": 4, "eval": 0.05}
    done = rlhf(LETTERS[["prompt"]], **options | still | given)
    assert set(done.curve("train_clip_fraction").values()) == set(done.curve("train_kl").values()) == {0}
    assert set(done.curve("kl").values()) <= {0} and max(done.curve("grad_norm").values()) > 0
