"""What goes into a run's members, or an opened model's, means what it means elsewhere."""

import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
import released
import transformers
from folders import bare_run, write
from helpers import easy, state_of, until
from in_process import InProcess

import nbtrain
from nbtrain import InputError, cli
from nbtrain.api import notebook
from nbtrain.core.errors import did_you_mean
from nbtrain.core.files import write_json
from nbtrain.data import samples, snapshots
from nbtrain.engines.nmt_compress.translator import Translator
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.serving import model_client
from nbtrain.kernels_support.serving.model_server import ModelServer

CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yes?"},
    {"role": "user", "content": "How?"},
]
SHORT = {"max_new_tokens": 5, "min_new_tokens": 5}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    released.unpack(folder)
    return folder


@pytest.fixture(autouse=True)
def served_in_this_process(monkeypatch):
    """The model server's own code answers, without the seconds that its process takes to start."""

    def call(model, method, /, *arguments, **keywords):
        request = model.request(method, arguments, keywords) | {"run": None}
        return ModelServer(model.engine, "cpu")._call(request, SimpleNamespace(poll=lambda: False, send=print))

    monkeypatch.setattr(model_client.ServedModel, "call", call)


def run_of(made, case):
    return nbtrain.open_run(next((made / "done" / case).glob("*/run.json")).parent)


def reply_by_transformers(folder, messages):
    tokenizer, model = (
        kind.from_pretrained(folder) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    return tokenizer.decode(model.generate(**inputs, **SHORT)[0, inputs["input_ids"].shape[1] :]).strip()


def test_generate_takes_a_conversation_or_a_list_of_them(made):
    run = run_of(made, "dpo")
    reply = run.generate(CHAT, **SHORT)
    assert reply == reply_by_transformers(made / "exports/dpo/actor", CHAT)
    assert run.generate([CHAT, CHAT[:1], "Hi"], **SHORT) == [reply, *[run.generate("Hi", **SHORT)] * 2]
    assert run.generate({"messages": CHAT}, **SHORT) == reply
    for wrong, hint in (
        ([{"role": "user"}], "Message 1 lacks"),
        (easy(), "one of its columns"),
        ([CHAT[0], "a"], "Message 2"),
    ):
        with pytest.raises(InputError, match=hint):
            run.generate(wrong)
    for case, hint in {"lora": "no chat template", "translate": "not conversations"}.items():
        with pytest.raises(InputError, match=hint):
            run_of(made, case).generate(CHAT)


def test_anyones_chat_model_is_prompted_by_its_template(llama):
    shutil.copytree(llama, "chat")
    write(
        "chat/chat_template.jinja", "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{% endfor %}<reply>"
    )
    model, expected = nbtrain.open_model("chat"), reply_by_transformers("chat", CHAT[:1])
    assert model.generate("Hi", **SHORT).strip() == model.predict(["Hi"], **SHORT)["prediction"][0].strip() == expected
    assert expected != nbtrain.open_model(llama).generate("Hi", **SHORT).strip()
    assert model.generate(CHAT, **SHORT).strip() == reply_by_transformers("chat", CHAT)
    predictor = get_engine("finetune").predictor("chat", "cpu", {})
    assert predictor.playground()["mode"] == "chat" and list(predictor.play(["Hi"], SHORT))[-1] == {
        "replies": [expected]
    }


def test_a_whole_rlhf_export_opens_with_its_variants(made):
    run, model = run_of(made, "ppo"), nbtrain.open_model(made / "exports/ppo")
    for variant in (None, "actor_ema"):
        assert model.generate(CHAT, variant=variant, **SHORT) == run.generate(CHAT, variant=variant, **SHORT)
    assert model.score(CHAT, "Like so.") == run.score([CHAT], ["Like so."])
    with pytest.raises(InputError, match="It has: actor, actor_ema, critic, reward"):
        model.load(variant="sft")
    nbtrain.rlhf(made / "pairs.jsonl", model=made / "exports/ppo", reward=made / "exports/ppo", check=True)


def test_every_export_of_a_translator_opens(made):
    run, sentences = run_of(made, "translate"), ["The dog sees the cat.", ""]
    converted = nbtrain.open_model(run.export("converted", format="ctranslate2", quantization="float32"))
    assert converted.generate(sentences, max_new_tokens=4) == run.generate(sentences, max_new_tokens=4)
    assert converted.evaluate(pd.read_csv(made / "phrases.csv")[:3])["rows"] == 3
    table = run.load().get_input_embeddings().weight
    for format in ("glove", "word2vec", "npy"):
        assert nbtrain.open_model(run.export(format, format=format)).embed(["<unk>"])[0].tolist() == table[1].tolist()


@pytest.mark.parametrize("case", ["classify", "lora", "ppo", "caption", "translate"])
def test_an_unknown_keyword_is_a_mistake_in_the_input(case, made):
    run, opened = run_of(made, case), nbtrain.open_model(made / "exports" / case)
    example = [str(made / "images/0.png")] if case == "caption" else ["fine"]
    calls = [(run.wait,), (run.export, "out"), (nbtrain.compare(run).wait,), (nbtrain.open_run, run.path)]
    calls += [(getattr(one, name), example) for one in (run, opened) for name in ("predict", "evaluate", "embed")]
    for member, *arguments in calls + ([(run.score, "a", "b")] if case == "ppo" else []):
        with pytest.raises(InputError, match="colour"):
            member(*arguments, colour=1)
    for keyword in ("method", "source"):
        with pytest.raises(InputError, match=keyword):
            run.predict(example, **{keyword: 1})


@pytest.mark.wide
def test_check_fails_whatever_launching_would_fail(bert, gpt2, made):
    pairs, text = samples.make("preferences")[:40], samples.make("fables")[:20]
    shutil.copytree(bert, "untokenised", ignore=shutil.ignore_patterns("tok*"))
    shutil.copytree(bert, "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    unsendable = io.FileIO(os.devnull, "w")
    for start, data, given, hint in [
        (nbtrain.finetune, easy(), {"model": "google/bert_uncased_L-2_H-128_A-two"}, "Check the spelling"),
        (nbtrain.finetune, easy(), {"model": "run:nothing"}, "no run nothing"),
        (nbtrain.finetune, easy(), {"model": "untokenised"}, "no tokenizer files"),
        (nbtrain.finetune, easy(), {"model": "weightless"}, "no weights"),
        (nbtrain.finetune, easy(), {"device": "cuda:63"}, "--device cuda"),
        (nbtrain.finetune, text, {"model": bert, "task": "lm"}, "needs a causal language model"),
        (nbtrain.finetune, text, {"model": gpt2, "task": "mlm"}, "needs a masked language model"),
        (nbtrain.rlhf, pairs, {"model": bert}, "needs a causal language model"),
        (nbtrain.rlhf, pairs, {"reward": bert}, "not a trained classifier"),
        (nbtrain.rlhf, pairs, {"reward": made / "exports/classify", "reward_label": "x"}, "not a label"),
        (nbtrain.rlhf, pairs, {"reward": lambda texts: [0]}, r"called as f\(prompts, replies\).*takes \(texts\)"),
        (nbtrain.rlhf, pairs, {"reward": lambda a, b: unsendable}, "cannot be sent to the worker"),
        (nbtrain.widedeep, made / "clicks.csv", {"tower": lambda x: x}, r"f\(embeddings, numbers\)"),
        (nbtrain.caption, made / "captions.csv", {"model": bert}, "needs a vision-language model"),
        (nbtrain.caption, made / "captions.csv", {"encoder": bert}, "must be a timm model"),
        (nbtrain.nmt_compress, made / "phrases.csv", {"model": gpt2}, "Give a Marian, T5"),
    ]:
        with pytest.raises(InputError, match=hint):
            start(data, check=True, **given)
    unsendable.close()
    assert not Path("nbtrain_runs").exists()


def test_a_tuned_translator_is_compared_with_what_it_started_from(made):
    pairs = pd.read_csv(made / "phrases.csv")
    # A model that says one word again and again, and references to match, so that it starts with a BLEU to lose.
    start = Translator.load(str(made / "exports/translate"))
    word = min(number for piece, number in start.tokenizer.get_vocab().items() if re.fullmatch(r"▁\w+", piece))
    start.model.final_logits_bias[0, word] = 3
    start.save(Path("start"))
    held = pairs[:6].assign(de=start.translate(pairs["en"][:6].tolist()))
    given = {"data": pairs[10:60], "eval": held, "model": "start", "num_beams": 1}
    tuned = InProcess("nmt_compress", given | {"max_steps": 2, "lr": 3, "warmup": 0, "compress": "int8"})
    tuned.finished |= {"int8", "compare"}
    assert tuned.train().metrics["bleu_before"] > 50 > tuned.metrics["bleu"]
    assert "before training it was" in tuned.said("verdict")
    assert not any(event["good"] for event in tuned.events if event["kind"] == "verdict")


def test_runs_that_were_scored_on_different_rows_are_not_compared_in_silence(capsys):
    frame = easy()
    sides = {"a": frame[:20], "b": frame[:20][::-1], "c": frame[20:40].set_axis(frame.index[:20])}
    for number, (name, held) in enumerate(sides.items()):
        stage = bare_run(name).stage("train")
        stage.mkdir(parents=True)
        snapshots.save(held, stage / "eval_rows.parquet")
        write_json(stage / "done.json", {"metrics": {"accuracy": number / 4}})
    assert "eval_set" not in nbtrain.compare("a", "b").table and not capsys.readouterr().err
    group = nbtrain.compare("a", "b", "c")
    assert group.table["eval_set"].tolist() == [1, 1, 2] and group.best.name == "c"
    assert capsys.readouterr().err.count("a, c were scored on different evaluation rows") == 2


def test_a_suggestion_is_made_only_when_it_is_close():
    with pytest.raises(InputError, match=r"no option cost\.$"):
        nbtrain.finetune(easy(), cost="mse")
    choices = ["label", "dpo", "max_steps", "hosts"]
    for typed, meant in {"lable": "label", "dop": "dpo", "steps": "max_steps", "HOST": "hosts"}.items():
        assert meant in did_you_mean(typed, choices)


def test_a_terminals_one_byte_codes_never_reach_it(capsys):
    write(bare_run("first").logs / "1-train-rank0.log", "a\x9b2Jb\x9d")
    assert cli.main(["logs", "first"]) == 0 and cli.main(["logs", "c\x9b2Jd"]) == 2
    printed = capsys.readouterr()
    assert "\nab\n" in printed.out and "no run cd " in printed.err
    assert str(InputError("c\x9b2Jd")) == "cd" and nbtrain.open_run("first").logs().endswith("\nab")


@pytest.mark.parametrize(("arguments", "code"), [(["--help"], 0), (["logs", "nothing"], 2)])
def test_a_closed_pipe_changes_no_exit_status(arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    assert (
        subprocess.run([sys.executable, "-m", "nbtrain", *arguments], stdout=writer, stderr=writer).returncode == code
    )
    os.close(writer)


def test_a_token_in_colabs_secrets_reaches_workers_and_no_file(bert, monkeypatch):
    """google.colab is a stand-in, with the one function that huggingface_hub calls too."""
    stand_in = SimpleNamespace(userdata=SimpleNamespace(get={"HF_TOKEN": "hf_madeUpForThisTest\n"}.__getitem__))
    monkeypatch.setitem(sys.modules, "google.colab", stand_in)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", "no-login")
    monkeypatch.setattr(notebook, "_may_ask", True)
    monkeypatch.setenv("NBTRAIN_SPARE_SECONDS", "0")
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.delenv("HF_TOKEN")
    run = nbtrain.finetune(easy(), model=bert)
    assert (
        psutil.Process(until(lambda: state_of(run).get("workers"))[0]).environ()["HF_TOKEN"] == "hf_madeUpForThisTest"
    )
    assert not any(b"madeUp" in path.read_bytes() for path in run.stop().path.rglob("*") if path.is_file())
