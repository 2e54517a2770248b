"""The code that the README, the pages and the examples show, run as it is written but on tiny models."""

import os
import re
import runpy
import shlex
from contextlib import nullcontext
from pathlib import Path

import families
import numpy as np
import pytest
import vision_models
import yaml
from helpers import PROJECT
from IPython.core.interactiveshell import InteractiveShell
from stand_in_hub import stand_in_hub

import nbtrain
from nbtrain import cli
from nbtrain.api import functions
from nbtrain.data import samples

BLOCK = re.compile(r"^```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
TRAINING_LINE = re.compile(r"%(finetune|rlhf|caption|widedeep|nmt_compress|tabular|sweep) (?!.*--check)")
# own_engine.py starts no run. Its page does.
EXAMPLES = sorted(path for path in PROJECT.glob("examples/*.py") if path.stem != "own_engine")
PAGES = [path for path in (PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))) if BLOCK.search(path.read_text())]


@pytest.fixture(autouse=True)
def tiny_runs(monkeypatch, request, tmp_path):
    """Every run gets a tiny model of the kind that it asks for, few rows and two steps."""
    checked, model = functions.checked, request.getfixturevalue

    def of_finetune(values):
        data = str(values["data"])
        if "summaries" in data:
            return {"model": families.build("t5", tmp_path / "t5"), "max_target_length": 8}
        if "shapes" in data:
            return {"model": model("dino")}
        return {"model": model("gpt2" if "fables" in data else "bert")}

    def of_caption(values):
        if not values.get("model"):
            return {"encoder": model("resnet")}
        folder = tmp_path / "vision"
        return {
            "model": str(folder) if folder.exists() else vision_models.saved(vision_models.smolvlm, folder),
            "image_size": None,
        }

    def of_rlhf(values):
        online = {"max_new_tokens": 8, "batch_size": 2} if values.get("reward") else {}
        return {"model": model("llama"), **online}

    def shrunk(engine, values, *, thorough):
        smaller = {"finetune": of_finetune, "rlhf": of_rlhf, "caption": of_caption}.get(engine.name, lambda _: {})
        changes = {"limit": 400 if engine.name == "widedeep" else 60, "max_steps": 2, "epochs": None}
        if not str(values.get("model")).startswith("run:"):
            changes |= smaller(values)
        changes = {} if values.get("embeddings") else changes
        # These need other machines, so the flags are only parsed. test_machines.py and test_remote.py run them.
        if any(map(values.get, ("on", "hosts", "slurm"))):
            changes |= dict.fromkeys(("on", "hosts", "slurm", "procs"))
        for name, value in changes.items():
            values.pop(name, None) if value is None else values.update({name: value})
        return checked(engine, values, thorough=thorough)

    monkeypatch.setattr(functions, "checked", shrunk)
    monkeypatch.setattr("nbtrain.api.label_inputs.frozen_encoders", lambda texts: [model("encoder")])


def write_the_files_that_pages_name():
    reviews, pairs = samples.make("reviews")[:200], samples.make("preferences")[:60]
    for name in ("reviews.csv", "tickets.csv", "test.csv"):
        reviews.to_csv(name, index=False)
    reviews.to_json("reviews.jsonl", orient="records", lines=True)
    reviews[["text"]].to_csv("new.csv", index_label="id")
    reviews[["text"]].to_csv("new_tickets.csv", index_label="ticket_id")
    searches = samples.make("searches")
    searches[:100].to_csv("clicked.csv", index=False)
    searches[["positive"]].rename(columns={"positive": "text"}).to_csv("articles.csv", index=False)
    Path("new_photos").mkdir()
    for number, image in enumerate(samples.make("shapes")["image"][:4]):
        Path(f"new_photos/{number}.png").write_bytes(image)
    replies = pairs.melt("prompt", var_name="side", value_name="completion")
    replies.assign(liked=replies.pop("side") == "chosen").to_csv("thumbs.csv", index=False)
    replies[:60].to_json("chats.jsonl", orient="records", lines=True)
    samples.make("clicks")[-1000:].to_parquet("day2.parquet")
    samples.make("scenes")[["image"]][:30].assign(question="How many?", answer="Two").to_parquet("questions.parquet")
    lines = (f"{n}\tU{n % 9}\t11/13/2019 1:05:58 AM\tN1 N2 N{n % 5}\tN{n % 7}-1 N{7 + n % 5}-0\n" for n in range(100))
    Path("behaviors.tsv").write_text("".join(lines))
    vectors = np.random.default_rng(0).normal(size=(300, 8)).round(3)
    words = ["king", *(f"word{number}" for number in range(299))]
    Path("glove.txt").write_text("".join(f"{w} {' '.join(map(str, v))}\n" for w, v in zip(words, vectors, strict=True)))


def choose_in_the_chat(chat):
    for prompt, chosen, rejected in samples.make("preferences")[:20].itertuples(index=False):
        chat._marks.add({"id": prompt, "turns": [prompt], "replies": [chosen, rejected], "verdict": "first"})


def run_command(line):
    program, *words = shlex.split(line, comments=True) or [""]
    if program == "nbtrain":
        assert not cli.main(words), line
    elif program == "make":  # CI runs the main targets, and the rest must at least exist.
        target = re.sub(
            "^bench-(.*)", lambda found: "bench-%" * (PROJECT / f"benchmarks/{found[1]}.py").exists(), words[0]
        )
        assert target and f"\n{target}:" in (PROJECT / "Makefile").read_text(), line
    else:
        assert program in ("", "pip"), line  # test_install.py installs the package.


@pytest.mark.matrix("README", "own_engine")
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_a_pages_code_runs(page, monkeypatch, tmp_path):
    write_the_files_that_pages_name()
    shell = InteractiveShell.instance()
    try:
        for language, code in BLOCK.findall(page.read_text()):
            if language == "sh":
                for line in code.splitlines():
                    run_command(line)
            elif language == "yaml":
                Path("run.yaml").write_text(code)
                assert nbtrain.finetune(config="run.yaml").wait().options["lr"] == float(yaml.safe_load(code)["lr"])
            else:
                if "chat.preferences" in code:
                    choose_in_the_chat(shell.user_ns["chat"])
                with stand_in_hub(monkeypatch, tmp_path) if "push_to_hub" in code else nullcontext():
                    shell.run_cell(code).raise_error()
    finally:
        InteractiveShell.clear_instance()
    code = "".join(code for _, code in BLOCK.findall(page.read_text()))
    statuses = {nbtrain.open_run(name).wait().status for name in nbtrain.runs().index}
    assert statuses == ({"done"} if TRAINING_LINE.search(code) else set())


@pytest.mark.matrix("own_engine")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs(example):
    assert runpy.run_path(os.fspath(example), run_name="__main__")["run"].status == "done"


def test_every_link_leads_somewhere():
    for page in (*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
