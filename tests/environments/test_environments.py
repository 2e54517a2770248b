"""Other people's environments. These download packages, so they run only when asked for: pytest -m environments

Each is a new virtual environment that links to the installed distributions which it should have, and to no others.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import sentencepiece
import transformers
from folders import write
from helpers import PROJECT, easy
from kills import cases
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.environments

DECLARED = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
HERE = Path(__file__).parent


def requirements(name, extras, pinned=None):
    if name == "nbtrain":
        listed = [
            *DECLARED["dependencies"],
            *(one for extra in extras for one in DECLARED["optional-dependencies"][extra]),
        ]
    else:
        listed = ((pinned or {}).get(name) or metadata.distribution(name)).requires or []
    parsed = map(Requirement, listed)
    return [one for one in parsed if not one.marker or any(one.marker.evaluate({"extra": x}) for x in ("", *extras))]


def closure(*wanted, pinned=None):
    """The distributions that pip would install."""
    seen, waiting = set(), list(map(Requirement, wanted))
    while waiting:
        one = waiting.pop()
        if (key := (canonicalize_name(one.name), tuple(sorted(one.extras)))) not in seen:
            seen.add(key)
            waiting += requirements(*key, pinned)
    return {name for name, _ in seen} - {"nbtrain"}


def environment(*wanted, pins=()):
    """Returns its Python."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    python, [packages] = Path("env/bin/python").absolute(), Path("env").glob("lib/*/site-packages")

    def install(*arguments):
        pip = [
            sys.executable,
            "-m",
            "pip",
            "--python",
            python,
            "install",
            "--quiet",
            "--no-compile",
            "--no-warn-conflicts",
        ]
        subprocess.run([*pip, *arguments], check=True, env=bare_variables())

    if pins:
        install("--no-deps", *pins)
    while True:
        pinned = {canonicalize_name(one.name): one for one in metadata.distributions(path=[str(packages)])}
        try:
            linked = closure(*wanted, pinned=pinned) - pinned.keys()
            break
        except metadata.PackageNotFoundError as error:  # Only an older version needs it.
            install(error.name)
    for name in linked:
        # Below google/, each distribution has a folder of its own.
        tops = {Path(*file.parts[: 1 + (file.parts[0] == "google")]) for file in metadata.files(name)}
        for top in tops - {Path(".."), Path("__pycache__")}:
            if not (packages / top).exists():
                (packages / top).parent.mkdir(exist_ok=True)
                (packages / top).symlink_to(Path(sysconfig.get_path("purelib"), top))
    (packages / "nbtrain").symlink_to(PROJECT / "nbtrain")
    return python


def bare_variables():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"NBTRAIN_SPARE_SECONDS": "0"}


def run_in(python, *arguments):
    result = subprocess.run([python, *arguments], capture_output=True, text=True, env=bare_variables())
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]


def trains(python, *runs):
    """Each of `runs` is an engine, its options and something to predict. They share one process, for its imports."""
    run_in(python, HERE / "train.py", json.dumps(runs))


def brief(engine, bert, gpt2, resnet):
    options, example = cases(bert, gpt2, resnet)[engine]
    shorter = {"max_steps": 2, "limit": 60, "eval": 0.1, "test": None}
    return engine, options | shorter | ({"recovery_steps": 1} if engine == "nmt_compress" else {}), example


def deberta():
    """Its tokenizer is a SentencePiece model and nothing else, as DeBERTa-v3's is."""
    config = {"vocab_size": 60, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.DebertaV2Model(transformers.DebertaV2Config(**config, intermediate_size=16)).save_pretrained("deberta")
    special = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "pad_piece": "[PAD]", "bos_piece": "[CLS]"}
    special |= {"eos_piece": "[SEP]", "unk_piece": "[UNK]", "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(easy()["text"]), model_prefix="deberta/spm", vocab_size=50, **special
    )
    write("deberta/tokenizer_config.json", '{"vocab_type": "spm"}')
    return "deberta"


@pytest.mark.parametrize("extra", ["finetune", "rlhf", "caption", "widedeep", "nmt"])
def test_an_extra_alone_trains_and_predicts(extra, bert, gpt2, resnet):
    python = environment(f"nbtrain[{extra}]")
    trains(python, brief({"nmt": "nmt_compress"}.get(extra, extra), deberta(), gpt2, resnet))
    if extra == "rlhf":
        run_in(
            python,
            "-c",
            "import nbtrain.engines.rlhf.data.answers as a; assert a.is_same(*map(a.answer_in, (8, '2^3')))",
        )


def with_and_without_adapters(bert, gpt2):
    plain = [brief(engine, bert, gpt2, None) for engine in ("finetune", "rlhf")]
    return [*plain, *((engine, options | {"lora": 2}, example) for engine, options, example in plain)]


def test_the_lowest_versions_that_we_allow(bert, gpt2):
    bounds = [
        one for one in requirements("nbtrain", ["finetune"]) if one.name in ("transformers", "accelerate", "peft")
    ]
    pins = [f"{one.name}=={limit.version}" for one in bounds for limit in one.specifier if limit.operator == ">="]
    # The newest of these are too new for that transformers.
    pins += [pin for pin in colab_pins() if pin.startswith(("huggingface_hub", "tokenizers", "datasets"))]
    trains(environment("nbtrain[finetune]", pins=pins), *with_and_without_adapters(bert, gpt2))


def colab_pins():
    return [line for line in (HERE / "colab.txt").read_text().splitlines() if not line.startswith("#")]


def test_colab_needs_no_upgrade_and_trains_from_its_kernel(bert, gpt2):
    has = {canonicalize_name(name): version for name, version in (pin.split("==") for pin in colab_pins())}
    ours = requirements("nbtrain", ["finetune", "caption", "widedeep", "nmt"])
    assert [str(one) for one in ours if one.name in has and has[one.name] not in one.specifier] == []
    python = environment("nbtrain[finetune]", "ipykernel", pins=colab_pins())
    trains(python, *with_and_without_adapters(bert, gpt2))
    run_in(python, HERE / "in_a_kernel.py", bert)
