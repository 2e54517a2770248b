"""PPO's arithmetic, and every stage called in-process on tiny models."""

import math
from pathlib import Path

import pytest
import torch
import transformers
from helpers import largest_difference
from in_process import InProcess

from nbtrain import InputError
from nbtrain.data import samples
from nbtrain.data.sources import to_source
from nbtrain.engines.rlhf.data.dialogue import Encoded
from nbtrain.engines.rlhf.model import Policy, end_scores, lay_out_pairs, longest_joined, pack, sum_by_reply
from nbtrain.engines.rlhf.setup import load_actor, load_scorer
from nbtrain.engines.rlhf.train import online
from nbtrain.engines.rlhf.train.ppo import PpoObjective
from nbtrain.training.context import Stopped
from nbtrain.training.layout import lay_out, model_inputs
from nbtrain.training.losses import TokenScorer

# The sample differs only in tone, which is too subtle for models this small and this new.
PREFERENCES = samples.make("preferences").assign(rejected=["No idea.", "Ask someone else."] * 450)
PROMPTS = [f"Once a {animal} {n}" for n in range(30) for animal in ("fox", "owl", "hare", "otter")]
ASKED, SAID = [[5, 6, 7, 8, 9], [10], [11, 0, 12]], [[13, 0], [14, 15, 16, 17], [0]]


def rlhf(data, folder="work", **options):
    return InProcess("rlhf", {"data": data, **options}, folder).train()


def letter_e(prompts, replies):
    return [reply.count("e") / max(len(reply), 1) * 10 for reply in replies]


def test_gae_matches_a_worked_example():
    mask = torch.tensor([[1.0, 1, 1], [1, 0, 0]])
    rewards = online.token_rewards(torch.tensor([9.0, -1]), torch.tensor([[1.0, 2, 0], [3, 7, 7]]), mask, 0.1)
    torch.testing.assert_close(rewards, torch.tensor([[-0.1, -0.2, 5], [-1.3, 0, 0]]))
    advantages, returns = online.advantages_and_returns(rewards, torch.tensor([[1.0, 2, 3], [0.5, 9, 9]]), mask)
    # Surprises 0.9, 0.8 and 2, each carried back at 0.95.
    torch.testing.assert_close(advantages, torch.tensor([[3.465, 2.7, 2], [-1.8, 0, 0]]))
    torch.testing.assert_close(returns, torch.tensor([[4.465, 4.7, 5], [-1.3, 0, 0]]))


def test_both_losses_match_worked_examples():
    mask, zero = torch.tensor([[1.0, 1, 1, 1, 0]]), torch.zeros(1, 5)
    loss, clipped = online.policy_loss(
        torch.tensor([[1.5, 1.5, 0.5, 0.5, 9]]).log(), zero, torch.tensor([[2.0, -2, 2, -2, 9]]), mask
    )
    assert (float(loss), int(clipped)) == (pytest.approx(-2.4 + 3 - 1 + 1.6), 2)
    loss = online.value_loss(torch.tensor([[1.0, 0.1, -1, 0, 9]]), zero, torch.tensor([[1.0, 1, 1, 0, 0]]), mask)
    assert float(loss) == pytest.approx(0.5 * (0.64 + 0.81 + 4))


def policy_of(name):
    critic = load_scorer(name, False)
    for weight in critic.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return Policy(load_actor(name, False), critic, load_actor(name, False), 0.7).train()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_nothing_depends_on_padding_or_batch_size(name, request):
    policy = policy_of(request.getfixturevalue(name))
    batch = lay_out(ASKED, SAID, pad=0)
    together, reference = policy(batch), policy.reference_log_probabilities(batch)
    rows = [Encoded(asked + said, [0] * len(asked + said), 0) for asked, said in zip(ASKED, SAID, strict=True)]
    scores = [end_scores(policy.critic, pack(rows, 0, left=left)) for left in (False, True)]
    for n, (asked, said) in enumerate(zip(ASKED, SAID, strict=True)):
        ids = torch.tensor([asked + said])
        log_p = (policy.actor(ids).logits[0, len(asked) - 1 : -1] / 0.7).log_softmax(-1)[range(len(said)), said]
        values = policy.critic(ids).logits[0, :, 0]
        for ours, plain in [
            (together["log_p"], log_p),
            (reference, log_p),
            (together["values"], values[len(asked) - 1 : -1]),
        ]:
            torch.testing.assert_close(ours[n, : len(said)], plain, atol=1e-4, rtol=0)
        assert [float(side[n].detach()) for side in scores] == pytest.approx([float(values[-1].detach())] * 2, abs=1e-4)


def rows_after_checking(model, longest):
    """Against each reply scored alone by plain transformers. The last pair's prompts were cut differently."""
    pairs = [
        tuple(Encoded(asked + said, [0] * len(asked) + [1] * len(said), len(asked)) for asked, said in sides)
        for sides in [
            [(ASKED[0], SAID[0]), (ASKED[0], SAID[1])],
            [(ASKED[1], SAID[1]), (ASKED[1], SAID[2])],
            [([3, 4, 5], SAID[2]), ([3, 5, 6], SAID[0])],
        ]
    ]
    batch = lay_out_pairs(pairs, 0, longest)
    log_p = TokenScorer(model).log_probabilities(model, model_inputs(batch), batch["labels"])[0]
    ends = model(**model_inputs(batch)).logits[..., 0].where(batch["is_last"], 0)
    for number, row in enumerate(pair[side] for side in (0, 1) for pair in pairs):
        logits, said = model(torch.tensor([row.ids])).logits[0], row.ids[row.prompt_length :]
        plain = logits[row.prompt_length - 1 : -1].log_softmax(-1)[range(len(said)), said].sum()
        torch.testing.assert_close(sum_by_reply(log_p, batch)[number], plain, atol=1e-4, rtol=0)
        torch.testing.assert_close(sum_by_reply(ends, batch)[number], logits[-1, 0], atol=1e-4, rtol=0)
    return len(batch["input_ids"])


@pytest.mark.parametrize(
    ("family", "settings", "rows"),
    [
        ("gpt2", {}, 3),
        ("llama", {}, 3),
        ("gpt_neox", {}, 3),
        ("mistral", {"num_key_value_heads": 1, "sliding_window": 7}, 6),
        ("bloom", {}, 6),
        ("mamba", {}, 6),
    ],
)
def test_two_replies_share_their_prompt_only_where_that_changes_nothing(family, settings, rows):
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **settings, intermediate_size=16, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    assert rows_after_checking(model, longest_joined(model)) == rows


def test_a_reward_model_that_reads_both_ways_gets_each_reply_apart(bert, gpt2):
    assert [longest_joined(load_scorer(name, False)) for name in (bert, gpt2)] == [0, 256]


def test_the_choice_to_stop_gets_gradient(gpt2):
    """The reply is the end-of-text token alone, which is also the pad token."""
    policy, batch = policy_of(gpt2), lay_out(ASKED[2:], SAID[2:], pad=0)
    before = policy(batch)["log_p"]
    rewards = online.token_rewards(torch.ones(1), torch.zeros(1, 1), batch["mask"], 0.1)
    advantages, _ = online.advantages_and_returns(rewards, torch.zeros(1, 1), batch["mask"])
    online.policy_loss(before, before.detach(), advantages, batch["mask"])[0].backward()
    torch.optim.SGD(policy.actor.parameters(), lr=0.01).step()
    assert policy(batch)["log_p"] > before + 0.01


@pytest.mark.parametrize(("name", "lora"), [("gpt2", None), ("llama", 2)])
def test_before_any_update_the_ratio_is_one_and_kl_is_zero(name, lora, request, monkeypatch):
    ratios, usual = [], PpoObjective.summed_loss

    def watched(job, model, batch):
        sampled = [log_p for episode in batch.get("episodes", ()) for log_p in episode.reply.log_p]
        old = torch.tensor(sampled) if sampled else batch["old_log_p"][batch["mask"] > 0]
        ratios.append(float((model(batch)["log_p"][batch["mask"] > 0] - old).detach().abs().max()))
        return usual(job, model, batch)

    monkeypatch.setattr(PpoObjective, "summed_loss", watched)
    done = rlhf(
        PROMPTS,
        model=request.getfixturevalue(name),
        reward=letter_e,
        max_steps=1,
        max_new_tokens=6,
        temperature=0.7,
        lora=lora,
        lr=1e-2,
    )
    assert ratios[0] < 1e-5 < ratios[1]
    assert done.curve("kl")[0] == pytest.approx(0, abs=1e-5)
    assert done.curve("train_kl")[1] == pytest.approx(0, abs=1e-5)


def test_ppo_learns_a_function_and_continues_plain_prompts(gpt2):
    done = rlhf(
        PROMPTS,
        model=gpt2,
        reward=letter_e,
        episodes=1500,
        max_new_tokens=6,
        lr=3e-3,
        eval=0.3,
        ptx_data=samples.make("fables")[:20],
        ptx_coef=0.05,
    )
    assert done.options.stages == ["ppo"]
    assert done.metrics["reward_after"] > done.metrics["reward_before"] + 1
    assert done.metrics["kl"] > 0.5
    assert done.predictor("ppo", "actor").dialogue.plain
    drift = [largest_difference(gpt2, done.model("ppo", variant)) for variant in ("actor_ema", "actor")]
    assert 0 < drift[0] < drift[1]


def test_ppo_resumes_exactly(gpt2):
    given = {
        "data": PROMPTS,
        "model": gpt2,
        "reward": letter_e,
        "max_steps": 8,
        "max_new_tokens": 6,
        "lr": 3e-3,
        "eval_every": 8,
    }
    unbroken, broken = InProcess("rlhf", given, "unbroken").train(), InProcess("rlhf", given, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=5)
    broken.train()
    for variant in ("actor", "actor_ema", "critic"):
        assert largest_difference(unbroken.model("ppo", variant), broken.model("ppo", variant)) < 1e-6


@pytest.mark.wide
def test_collapse_to_an_empty_reply_is_survived_and_pointed_out(gpt2):
    def silence(prompts, replies):
        return [-len(reply) / 4 for reply in replies]

    sft = rlhf(PREFERENCES[:200].assign(chosen="Ok"), "sft", stages="sft", model=gpt2, lr=3e-3, max_steps=25)
    done = rlhf(
        PREFERENCES[["prompt"]][:300],
        model=str(sft.model("sft", "sft")),
        reward=silence,
        max_steps=40,
        lr=1e-2,
        kl_coef=0,
        max_new_tokens=4,
    )
    assert "got the same reply, ''" in done.said("warning")
    assert done.metrics["ended"] > 0.9


def test_a_bad_reward_function_is_explained(gpt2):
    with pytest.raises(InputError, match="a finite number for each reply"):
        rlhf(PROMPTS, model=gpt2, reward=lambda prompts, replies: [math.nan] * len(replies), max_new_tokens=4)


@pytest.mark.matrix("None")
@pytest.mark.parametrize("lora", [None, 8])
def test_all_three_stages_learn(gpt2, lora):
    given = {
        "sft_lr": 1e-2,
        "sft_epochs": 8,
        "rm_lr": 2e-3,
        "rm_epochs": 2,
        "ppo_lr": 5e-4,
        "ppo_max_steps": 3,
        "max_new_tokens": 48,
    }
    done = rlhf(
        PREFERENCES[:500],
        model=gpt2,
        test=PREFERENCES[500:530],
        lora=lora,
        gradient_checkpointing=bool(lora),
        eval_every=40,
        **given,
    )
    metrics = done.metrics
    assert metrics["sft_perplexity"] < (0.85 if lora else 0.02) * metrics["sft_perplexity_before"]
    assert min(metrics["rm_accuracy"], metrics["rm_train_accuracy"], metrics["test_rm_accuracy"]) > 0.85
    assert {"reward_before", "reward_after", "kl", "test_reward"} <= metrics.keys()
    assert done.views("samples")[-1]["tables"][0]["columns"] == ["prompt", "start", "sft", "ppo"]
    reward, row = done.predictor("rm", "reward"), PREFERENCES.iloc[600]
    better, worse = reward.score([row["prompt"]] * 2, [row["chosen"], row["rejected"]])
    assert (
        better
        > worse
        == pytest.approx(reward.predict(to_source([(row["prompt"], row["rejected"])]))["prediction"][0], abs=1e-4)
    )
    assert reward.evaluate(to_source("work/rm/eval.jsonl"))["accuracy"] == metrics["rm_accuracy"]
    if not lora:
        assert done.curve("ended", "ppo")[0] > 0.5
        chat = transformers.pipeline("text-generation", str(done.model("ppo", "actor")))
        plain = chat([{"role": "user", "content": row["prompt"]}], do_sample=False, max_new_tokens=20)[0][
            "generated_text"
        ][-1]["content"]
        assert done.predictor("ppo", "actor").generate([row["prompt"]], max_new_tokens=20) == [[plain.strip()]]


def test_dpo_learns_and_resumes(llama):
    run = InProcess(
        "rlhf", {"data": PREFERENCES[:300], "model": llama, "stages": "dpo", "lr": 2e-3, "test": PREFERENCES[300:330]}
    )
    with pytest.raises(Stopped):
        run.train(stop_at=10)
    assert run.curve("train_loss")[1] == pytest.approx(math.log(2), abs=1e-4)
    assert min(run.train().metrics["dpo_accuracy"], run.metrics["test_dpo_accuracy"]) > 0.85


@pytest.mark.wide
def test_another_backbone_or_a_classifier_can_give_the_reward(gpt2, bert):
    quick = {"model": gpt2, "max_new_tokens": 4, "ppo_max_steps": 1}
    done = rlhf(PREFERENCES[:300], "backbone", stages="rm,ppo", rm_model=bert, rm_lr=3e-3, rm_epochs=4, **quick)
    assert done.metrics["rm_accuracy"] > 0.8
    judge = InProcess(
        "finetune", {"data": samples.make("reviews")[:100], "model": bert, "max_steps": 1}, "judge"
    ).train()
    done = rlhf(PROMPTS, reward=str(judge.model()), reward_label="Mixed", **quick)
    assert "probability of the label mixed" in done.said("note")
    assert 0 < done.metrics["reward_before"] < 1
    with pytest.raises(InputError, match="not a trained classifier"):
        rlhf(PROMPTS, "untrained", reward=bert, **quick)


def test_long_records_are_dropped_with_a_warning_or_truncated(gpt2):
    data = PREFERENCES[:60].assign(
        chosen=lambda frame: frame["chosen"] + [" and so on" * 90 * (n % 2) for n in range(60)]
    )
    dropped = rlhf(data, "dropped", stages="sft", model=gpt2, max_steps=1, max_length=120)
    assert "dropped 30 rows over 120 tokens" in dropped.said("warning")
    kept = rlhf(data, "kept", stages="sft", model=gpt2, max_steps=1, max_length=120, overlong="truncate")
    assert kept.metrics["train_rows"] + kept.metrics["eval_rows"] == 60
    assert len(Path("kept/sft/train.jsonl").read_text().splitlines()) == kept.metrics["train_rows"]
