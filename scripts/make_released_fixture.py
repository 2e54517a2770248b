"""Write the tests' archive of runs and exports, with the code of the released commit. See tests/support/released.py."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parents[1]
sys.path.append(str(PROJECT / "tests" / "support"))

from released import ARCHIVE, CASES, COMMIT, ROOT  # noqa: E402


def write_inputs() -> None:
    import pandas as pd
    import timm
    import tiny_models
    import torch
    import transformers
    from PIL import Image
    from safetensors.torch import save_model

    from nbtrain.data import samples
    from nbtrain.engines.nmt_compress import options, starting

    samples.make("reviews")[:80].to_csv("reviews.csv", index=False)
    samples.make("clicks")[:200].to_csv("clicks.csv", index=False)
    samples.make("preferences")[:80].to_json("pairs.jsonl", orient="records", lines=True)
    Path("fables.txt").write_text("\n".join(samples.make("fables")["text"][:12]))
    (phrases := samples.make("phrases")[:120][["en", "de"]]).to_csv("phrases.csv", index=False)
    scenes = samples.make("scenes")[:15]
    Path("images").mkdir()
    for number, image in enumerate(scenes["image"]):
        Image.open(io.BytesIO(image)).resize((32, 32)).save(f"images/{number}.png")
    rows = {"image": [f"images/{number}.png" for number in range(15)], "caption": scenes["caption"].str[0]}
    pd.DataFrame(rows).to_csv("captions.csv", index=False)

    for name, kind, shrunk in (
        ("bert", transformers.BertForMaskedLM, {"hidden_size": 8, "intermediate_size": 16}),
        ("gpt2", transformers.GPT2LMHeadModel, {"n_embd": 4, "n_positions": 128, "initializer_range": 0.3}),
    ):
        config = transformers.AutoConfig.from_pretrained(getattr(tiny_models, name)(f"models/{name}"), **shrunk)
        kind(config).save_pretrained(f"models/{name}")
    starting.SIZES["tiny"] = (1, 8, 2, 16, 60, 3e-3)
    settings = options.NmtOptions(data=phrases, src="en", tgt="de", size="tiny")
    starting.new_translator(phrases, settings).save(Path("models/marian"))
    Path("models/resnet").mkdir()
    tiny_models.timm_model(Path("models/resnet"), "test_resnet")
    encoder = timm.create_model("test_resnet")
    with torch.no_grad():
        for weight in encoder.parameters():  # Weights that repeat take no room in the archive.
            weight.copy_((weight.flatten()[:97].repeat(weight.numel() // 8 + 1)[: weight.numel()]).view_as(weight))
        for name, weight in encoder.named_parameters():
            weight.fill_(1) if weight.ndim == 1 and name.endswith("weight") else None
        for _ in range(20):
            encoder.train()(torch.randn(4, 3, 64, 64))
    save_model(encoder, "models/resnet/model.safetensors")


def stop_half_way(run: Any, stage: str) -> None:
    log = run.path / "events.jsonl"
    while run.status == "running" and not (
        log.exists() and f'"metrics","stage":"{stage}","step":3,' in log.read_text()
    ):
        time.sleep(0.002)
    assert run.stop().status == "stopped", run.logs()


def train() -> None:
    import nbtrain

    write_inputs()
    answers = {}
    for name, (engine, options, stage, _, example) in CASES.items():
        os.environ["NBTRAIN_DIR"] = f"stopped/{name}"
        stop_half_way(getattr(nbtrain, engine)(**options), stage)
        os.environ["NBTRAIN_DIR"] = f"done/{name}"
        run = getattr(nbtrain, engine)(**options).wait()
        answers[name] = {"prediction": run.predict(example)["prediction"].tolist(), "metrics": run.metrics}
        run.export(f"exports/{name}")
    Path("answers.json").write_text(json.dumps(answers))


def pack(root: Path) -> None:
    for pattern in (".cache", "logs", ".state"):
        for folder in list(root.rglob(pattern)):
            shutil.rmtree(folder)
    for path in root.rglob("*.json"):
        if path.name == "run.json":
            path.write_text(json.dumps(json.loads(path.read_text()) | {"origin": {}}))
        elif path.name == "state.json":
            path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "localhost"}))
        if str(root) in (text := path.read_text()):
            path.write_text(text.replace(str(root), ROOT))
    ARCHIVE.parent.mkdir(exist_ok=True)
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted(root.iterdir()):
            archive.add(
                path, path.name, filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
            )


def main() -> None:
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as root:
        source = subprocess.run(["git", "archive", COMMIT, "nbtrain"], cwd=PROJECT, capture_output=True, check=True)
        with tarfile.open(fileobj=io.BytesIO(source.stdout)) as archive:
            archive.extractall(code, filter="data")
        variables = {"PYTHONPATH": code, "OMP_NUM_THREADS": "1", "XDG_STATE_HOME": f"{root}/.state"}
        subprocess.run(
            [sys.executable, Path(__file__).resolve(), "train"], cwd=root, env=os.environ | variables, check=True
        )
        pack(Path(root))


if __name__ == "__main__":
    train() if sys.argv[1:] else main()
