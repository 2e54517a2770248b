"""What an export says about itself, and what becomes of it on a hub."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import families
import huggingface_hub
import pytest
import torch
import transformers
import yaml
from exported import QUICK, VERSION_4, predict_of_card, record_of
from folders import write
from helpers import easy, need, until
from in_process import finished_run
from safetensors.torch import load_file, save_file
from stand_in_hub import TOKEN, stand_in_hub

from nbtrain import InputError
from nbtrain.core.text import figure
from nbtrain.export.formats.pretrained import Loaded, Transformers
from nbtrain.kernels_support.store.fingerprints import folder_key
from nbtrain.models.folders import READ_BY_VERSION_4


def test_a_card_has_the_base_the_line_and_the_datas_hash_but_no_rows(bert, tmp_path):
    shutil.copytree(bert, "base")
    write("base/README.md", "---\nlicense: apache-2.0\n---\n")
    easy().to_csv("rows.csv", index=False)
    run = finished_run("runs", "finetune", tmp_path / "rows.csv", model="base", **QUICK)
    card = (run.export("out") / "README.md").read_text()
    head = yaml.safe_load(card.split("---")[1])
    assert (head["license"], head["pipeline_tag"]) == ("apache-2.0", "text-classification")
    assert "Its base is `base`, whose licence is `apache-2.0`" in card and "181 rows" in card
    assert "%finetune rows.csv --model base --max-steps 8 --eval-every 99" in card
    assert hashlib.sha256(Path("rows.csv").read_bytes()).hexdigest() in card
    figures = [figure(run.metrics[f"accuracy{end}"]) for end in ("", "_low", "_high")]
    assert "| `accuracy` | {} | {} to {} |".format(*figures) in card
    assert "19 of 19 answers are the run's" in card and "rows a second" in card and "transformers 4.57" in card
    for text in (card, json.dumps(record_of("out"))):
        assert str(tmp_path) not in text and not any(row in text for row in easy()["text"])

    later = finished_run("runs", "finetune", easy(), model="out", **QUICK)
    assert record_of(later.export("later", check=False))["origin"]["base"]["license"] == "apache-2.0"


def test_a_card_says_what_its_metrics_were_measured_on(bert):
    for given, said in (({"folds": 2}, "come from 2 other models"), ({"eval": 0}, "Nothing was held out")):
        run = finished_run("runs", "finetune", easy(rows=40), model=bert, max_steps=1, **given)
        card = (run.export("out", check=False) / "README.md").read_text()
        assert said in card and "chose the checkpoint" not in card


def test_a_regressor_is_refused_a_precision_that_cannot_hold_its_predictions(bert):
    run = finished_run("runs", "finetune", easy((5400.5, 5410.0), 40), task="regress", model=bert, max_steps=1)
    for dtype in ("float16", "bfloat16"):
        with pytest.raises(InputError, match="16 bits cannot hold"):
            run.export("out", dtype=dtype)
    assert not Path("out").exists()


def test_an_export_that_differs_or_fails_is_told_and_kept(run_of, monkeypatch, capsys):
    write_rightly = Transformers.write

    def spoiled(format, loaded, folder, *precision):
        notes = write_rightly(format, loaded, folder, *precision)
        tensors = load_file(folder / "model.safetensors")
        save_file(tensors | {"classifier.weight": -tensors["classifier.weight"]}, folder / "model.safetensors")
        return notes

    monkeypatch.setattr(Transformers, "write", spoiled)
    card, said = (run_of("classify").export("out") / "README.md").read_text(), capsys.readouterr().err
    assert re.search(r"Warning: In transformers' pipeline, 0 of \d\d answers", said)
    assert "its accuracy is 0, and the run's 1.000" in said
    assert "the run gives" in said and "the run gives" not in card and "**Warning.**" in card

    monkeypatch.setattr(Transformers, "write", lambda *given: write(given[2] / "config.json", "{}") and [])
    assert record_of(run_of("classify").export("out"))["checks"][0]["failed"]
    assert "Warning: It failed in transformers' pipeline." in capsys.readouterr().err


def test_a_stopped_runs_card_claims_no_more_than_it_has(released_runs):
    origin = record_of(released_runs("classify", "stopped").export("out", check=False))["origin"]
    assert f"weights of step {origin['step']}" in Path("out/README.md").read_text()
    assert origin["line"].startswith("%finetune reviews.csv") and "--grad-accum 2" in origin["line"]


def test_the_users_readme_stays_and_the_same_model_keeps_its_identity(run_of):
    key = folder_key(run_of("classify").export("out", check_rows=2))
    assert folder_key(run_of("classify").export("out", check_rows=3)) == key
    write("out/README.md", "mine")
    run_of("classify").export("out", check=False)
    assert Path("out/README.md").read_text() == "mine" and "## Use it" in Path("out/nbtrain-card.md").read_text()


READ_ALL = """
import json, sys, torch, transformers
results = {"version": transformers.__version__}
for folder in sys.argv[1:]:
    tokenizer, config = (kind.from_pretrained(folder) for kind in (transformers.AutoTokenizer, transformers.AutoConfig))
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder)
    text = "The fox, 12 of them!"
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template([{"role": "user", "content": text}], tokenize=False)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    logits = model(ids, **{"decoder_input_ids": ids} if config.is_encoder_decoder else {}).logits
    results[folder] = [*ids[0].tolist(), *logits.flatten()[-5:].tolist(), int(config.to_dict().get("use_cache", 1))]
"""


@pytest.mark.wide
def test_transformers_4_reads_the_families_that_cards_say_it_does(run_of, released_runs, gpt2, monkeypatch):
    need(VERSION_4.is_dir(), "transformers 4.57 must be installed; run make runtimes")
    run_of("chat").export("llama", variant="actor", check=False)
    run_of("classify").export("bert", check=False)
    released_runs("lora").export("gpt2", check=False)
    released_runs("translate").export("marian", check=False)
    rope = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}, "use_cache": False}
    small = {"vocab_size": 608, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    configs = {name: families.config(name, **rope) for name in ("mistral", "qwen2", "qwen3")} | {
        "t5": families.config("t5")
    }
    configs |= {name: transformers.AutoConfig.for_model(name, **small) for name in ("distilbert", "roberta")}
    for name, config in configs.items():
        tokenizer = families._tokenizer(name)
        tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
        Transformers().write(
            Loaded(families.auto_class(name).from_config(config), tokenizer), Path(name), "float32", None
        )

    command = [sys.executable, "-c", f"{READ_ALL}\nprint(json.dumps(results))", *READ_BY_VERSION_4]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(VERSION_4), "USE_TF": "0"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    monkeypatch.setattr(sys, "argv", ["", *READ_BY_VERSION_4])
    with torch.no_grad():
        exec(READ_ALL, names := {})
    assert (theirs := json.loads(done.stdout))["version"].startswith("4.57")
    for name in READ_BY_VERSION_4:
        assert theirs[name] == pytest.approx(names["results"][name], abs=1e-4) and theirs[name][-1] == 1, name


@pytest.mark.wide
def test_push_to_hub_is_private_unless_told_and_its_card_runs(run_of, monkeypatch, tmp_path):
    run = run_of("chat")
    with stand_in_hub(monkeypatch, tmp_path) as repos:
        assert run.push_to_hub("tea", format="adapter", check=False).endswith("/someone/tea")
        assert repos["someone/tea"]["private"] and "adapter_model.safetensors" in repos["someone/tea"]["files"]
        run.push_to_hub("someone/tea", check_rows=1)
        files = repos["someone/tea"]["files"]
        assert "model.safetensors" in files and not [name for name in files if "adapter" in name]
        assert [name for name in files if name[0] == "."] == [".nbtrain-files"]
        assert b"1 of 1 answer" in files["README.md"] and not any(
            TOKEN.encode() in content for content in files.values()
        )

        run.push_to_hub("open", private=False, check=False)
        assert not repos["someone/open"]["private"]
        repos["someone/theirs"] = {"private": True, "files": {"model.safetensors": b"theirs"}}
        for name, options, hint in (
            ("open", {}, "is public"),
            ("theirs", {}, "not an export"),
            ("new", {"token": "wrong"}, "Set HF_TOKEN"),
            ("new", {"format": "onnx"}, "cannot be exported as onnx"),
        ):
            with pytest.raises(InputError, match=hint):
                run.push_to_hub(name, **options)
        assert "someone/new" not in repos and repos["someone/theirs"]["files"] == {"model.safetensors": b"theirs"}
    Path("fetched").mkdir()
    for name, content in files.items():
        Path("fetched", name).write_bytes(content)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", {"someone/tea": "fetched"}.get)
    chat = [{"role": "user", "content": "How?"}]
    assert predict_of_card("fetched")([chat], max_new_tokens=5) == [run.generate(chat, max_new_tokens=5)]


def test_the_panels_control_exports_and_shows_the_check(run_of):
    panel = run_of("regress").panel()
    assert [name for name, _ in panel._export["formats"]] == ["transformers", "adapter", "onnx"]
    panel._on_message(None, {"action": "export", "path": "out", "format": "adapter"}, [])
    assert (
        "In peft, 20 of 20" in until(lambda: panel._export.get("told"))[1] and Path("out/adapter_config.json").exists()
    )
    panel._on_message(None, {"action": "export", "path": "."}, [])
    assert "not an export" in until(lambda: panel._export.get("error"))
    panel.close()
