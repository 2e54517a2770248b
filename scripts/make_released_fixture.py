"""Write the tests' archive of runs and exports with a released commit's code: make_released_fixture.py COMMIT.

The data and the starting models are those in the first release's archive. See tests/support/released.py.
"""

import io
import json
import os
import pickle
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

import released  # noqa: E402


def stop_half_way(run: Any, stage: str) -> None:
    log = run.path / "events.jsonl"
    while run.status == "running" and not (
        log.exists() and f'"metrics","stage":"{stage}","step":3,' in log.read_text()
    ):
        time.sleep(0.002)
    assert run.stop().status == "stopped", run.logs()


def label_by_the_panels(classifier: Any, chat_model: Any) -> dict[str, Any]:
    """Make some Review decisions and chat marks, and return what the runs then give."""
    from nbtrain.training.review import decide, read_queue

    queue = read_queue(classifier.path) or {}
    first, second, third = (row["position"] for row in queue["rows"][:3])
    for position, action in ((first, "drop"), (second, "relabel"), (third, "drop"), (third, "undo")):
        decide(classifier.path, {"position": position, "action": action, "label": queue["classes"][0]})
    chat = chat_model.playground()
    for number, verdict in enumerate(("first", "second", "both bad")):
        chat._marks.add({"id": str(number), "turns": [f"Why {number}?"], "replies": ["So.", "No."], "verdict": verdict})
    return {"corrected": classifier.corrected.to_dict("list"), "marks": chat.marks.to_dict("list")}


def train(commit: str) -> None:
    import nbtrain

    answers, runs = {}, {}
    for name, (engine, options, stage, example) in released.cases_of(commit).items():
        os.environ["NBTRAIN_DIR"] = f"stopped/{name}"
        stop_half_way(getattr(nbtrain, engine)(**options), stage)
        os.environ["NBTRAIN_DIR"] = f"done/{name}"
        run = runs[name] = getattr(nbtrain, engine)(**options).wait()
        answers[name] = {"prediction": run.predict(example)["prediction"].tolist(), "metrics": run.metrics}
        run.export(f"exports/{name}", check=False, **({"format": "adapter"} if name == "grpo" else {}))
    Path("answers.json").write_text(json.dumps(answers | label_by_the_panels(runs["metric"], runs["grpo"])))


def pack(root: Path, commit: str) -> None:
    """Leave out all that would name this machine."""
    for pattern in (".cache", "logs", ".state"):
        for folder in list(root.rglob(pattern)):
            shutil.rmtree(folder)
    for path in root.rglob("inputs/*.pickle"):
        _, function = pickle.loads(path.read_bytes())
        path.write_bytes(pickle.dumps(([], function)))
    for path in (*root.rglob("*.json"), *root.rglob("*.md")):
        if path.name == "run.json":
            path.write_text(json.dumps(json.loads(path.read_text()) | {"origin": {}}))
        elif path.name == "state.json":
            path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "localhost"}))
        if str(root) in (text := path.read_text()):
            path.write_text(text.replace(str(root), released.ROOT))
    with tarfile.open(released.archive_of(commit), "w:xz", preset=9) as archive:
        for name in released.RESULTS:
            archive.add(root / name, name, filter=lambda one: one.replace(uid=0, gid=0, uname="", gname="", deep=False))


def main(commit: str) -> None:
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as root:
        source = subprocess.run(["git", "archive", commit, "nbtrain"], cwd=PROJECT, capture_output=True, check=True)
        with tarfile.open(fileobj=io.BytesIO(source.stdout)) as archive:
            archive.extractall(code, filter="data")
        released.unpack_inputs(root)
        variables = {"PYTHONPATH": code, "OMP_NUM_THREADS": "1", "XDG_STATE_HOME": f"{root}/.state"}
        command = [sys.executable, str(Path(__file__).resolve()), commit, "train"]
        subprocess.run(command, cwd=root, env=os.environ | variables, check=True)
        pack(Path(root), commit)


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[2:] else main(sys.argv[1])
