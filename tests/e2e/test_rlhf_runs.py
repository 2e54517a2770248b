"""%rlhf as real processes."""

import subprocess
import sys

import pytest
import transformers
from helpers import state_of, until

import nbtrain
from nbtrain.data import samples


@pytest.mark.wide
@pytest.mark.real_data
def test_chinese_data_through_all_stages_on_two_ranks_under_zero_2(gpt2, public_data):
    markers = {"human_text": r"\n\n人類:", "assistant_text": r"\n\n助理:"}
    given = {
        "model": gpt2,
        "limit": 120,
        "max_length": 128,
        "overlong": "truncate",
        "max_new_tokens": 8,
        "batch_size": 4,
        "lr": 3e-3,
    }
    run = nbtrain.rlhf(public_data / "rlhf/oasst_zh/oaast_rm_zh.json", procs=2, deepspeed=2, **markers, **given)
    assert run.metrics["sft_perplexity"] < run.metrics["sft_perplexity_before"]
    assert run.history["stage"].unique().tolist() == ["sft", "rm", "ppo"]
    folder = run.export("out")
    assert sorted(path.name for path in folder.iterdir() if path.is_dir()) == ["actor", "actor_ema", "critic", "reward"]
    for actor in ("actor", "actor_ema"):
        assert transformers.AutoModelForCausalLM.from_pretrained(folder / actor).config.model_type == "gpt2"
    asked = transformers.AutoTokenizer.from_pretrained(folder / "actor").apply_chat_template(
        [{"role": "user", "content": "你好"}], tokenize=False, add_generation_prompt=True
    )
    assert asked == "\n\n人類: 你好\n\n助理:"


@pytest.mark.wide
def test_finished_stages_are_never_trained_again(gpt2):
    data = samples.make("preferences")[:200].assign(rejected="No idea.")
    given = {"model": gpt2, "sft_lr": 1e-2, "sft_epochs": 6, "rm_lr": 3e-3, "max_new_tokens": 8, "name": "helper"}
    run = nbtrain.rlhf(data, **given)
    until(lambda: state_of(run).get("stage") == "ppo")
    assert {"sft_perplexity", "rm_accuracy"} <= run.stop().metrics.keys()
    assert isinstance(run.generate("How do I mend a kettle?"), str)

    changed = nbtrain.rlhf(data, ppo_lr=1e-4, **given)
    assert changed.wait().path != run.path
    assert [path.name for path in changed.path.glob("logs/*rank*")] == ["3-ppo-rank0.log"]
    better, worse = changed.score(data["prompt"][:1].tolist() * 2, [data["chosen"][0], data["rejected"][0]])
    assert better > worse
    assert changed.predict(data[:2], max_new_tokens=3).index.tolist() == [0, 1]
    assert len(changed.predictions) == changed.metrics["eval_rows"]

    chat = subprocess.run(
        [sys.executable, "-m", "nbtrain", "chat", "helper/sft"],
        input="Hello\nclear\nAgain\nquit\n",
        capture_output=True,
        text=True,
    )
    assert (chat.returncode, chat.stdout.count("Model: ")) == (0, 2)
