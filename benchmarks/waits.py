"""The waits that users feel, what a panel costs, and how both grow with many runs and long ones."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import psutil
from common import DATA, TURNS, main, report, report_ratio
from side_by_side import training_seconds

import nbtrain
from nbtrain.data import samples
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.kernels_support.store.event_log import EventWriter, read_events
from nbtrain.kernels_support.store.folder import RunFolder

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
SST2 = {"data": str(DATA / "finetune/sst2/train.tsv"), "eval": str(DATA / "finetune/sst2/dev.tsv"), "model": TINY_BERT}


def _seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _scratch(name: str) -> Path:
    (folder := Path(os.environ["NBTRAIN_DIR"], f".{name}")).mkdir(exist_ok=True)
    return folder


def _made_up_run(folder: Path) -> RunFolder:
    """The records of a finished run, with no training behind them."""
    folder.mkdir(parents=True, exist_ok=True)
    record = {"format": 1, "engine": "finetune", "name": folder.name, "created": 0, "choices": [], "options": {}}
    (folder / "run.json").write_text(json.dumps(record | {"stages": [{"name": "train"}]}))
    RunFolder(folder).write_state("done", spark=[1 / step for step in range(1, 25)], result=["accuracy", 0.5])
    return RunFolder(folder)


def _log_steps(folder: RunFolder, steps: range) -> None:
    with EventWriter(folder.events) as log:
        for step in steps:
            values = {"epoch": step / 1e5, "train_loss": 1 / (1 + step), "lr": 1e-3, "grad_norm": 1.2345678}
            log({"kind": "metrics", "stage": "train", "step": step, "time": time.time(), "values": values})


def in_the_browser() -> None:
    from lab import command, evaluate, notebook_page

    flags = " ".join(f'--{name} "{value}"' for name, value in SST2.items())
    warming = f"first = %finetune {flags} --max-steps 300 --fresh --wait --no-panel"
    with (
        chdir(_scratch("lab")),
        notebook_page(warming, f"import time; began = time.time()\nrun = %finetune {flags} --fresh") as page,
    ):
        for name, selector, most in (("sign of life", ".nbt-status", 1), ("point on a curve", ".nbt-chart", 2.5)):
            page.wait_for_function(f"document.querySelector('.jp-Notebook {selector}')")
            seen = time.time()
            report(f"seconds from the magic to the first {name}", seen - float(evaluate(page, "began")), most=most)
        run, delays = nbtrain.open_run(nbtrain.runs().index[0]), []
        for number in range(9):
            time.sleep(0.37)
            with EventWriter(run.path / "events.jsonl") as log:
                log({"kind": "warning", "stage": "train", "step": None, "topic": "probe", "text": f"probe {number}"})
            delays.append(
                _seconds(
                    lambda number=number: page.wait_for_function(
                        f"document.querySelector('.jp-Notebook .nbt').textContent.includes('probe {number}')"
                    )
                )
            )  # type: ignore[misc]
        report("seconds from an event to the browser, at worst", max(delays), most=0.5)
        _log_steps(run.stop()._folder, range(10**4, 10**6 + 10**4))
        page.get_by_role("tab", name="Training runs").click()
        page.get_by_role("button", name=run.name, exact=True).click()
        report(
            "seconds to open a tab on a million events",
            _seconds(lambda: page.wait_for_function("document.querySelector('[id^=nbtrain-run-] .nbt-line')")),
            most=2,
        )
        report("seconds to make its panel", _seconds(run.panel), most=2)
        page.get_by_role("tab", name="test.ipynb").click()
        command(page, "docmanager:save")
        page.wait_for_timeout(2000)
        report("kB in the saved notebook", Path("test.ipynb").stat().st_size / 1000, most=300)


def first_run() -> None:
    _first_run(SST2)


def first_run_few_rows() -> None:
    few = _scratch("few") / "rows.csv"
    pd.read_csv(SST2["data"], sep="\t", quoting=3).sample(500, random_state=0).to_csv(few, index=False)
    _first_run(SST2 | {"data": str(few)})


def _first_run(given: dict[str, str]) -> None:
    """Each turn has a new kernel and no spare process, until `%load_ext` starts one."""
    from lab import evaluate, notebook_page

    flags, waits = " ".join(f'--{name} "{value}"' for name, value in given.items()), []
    for turn in range(TURNS):
        cells = "import time; time.sleep(10)", f"began = time.time()\nrun = %finetune {flags} --fresh"
        with (
            tempfile.TemporaryDirectory(dir="/tmp") as spares,
            chdir(_scratch(f"{Path(given['data']).stem}-{turn}")),
            patch.dict(os.environ, NBTRAIN_SPARE_DIR=spares, NBTRAIN_DIR="runs"),
            notebook_page(*cells) as page,
        ):
            page.wait_for_function("document.querySelector('.jp-Notebook .nbt-chart')")
            waits.append(time.time() - float(evaluate(page, "began")))
            evaluate(page, "run.stop().name")
    name = f"seconds to the first point ({min(waits):.1f} to {max(waits):.1f} in {TURNS} turns)"
    report(name, statistics.median(waits), most=5)


def warm_model() -> None:
    from nbtrain.engines.registry import get_engine

    run, texts, engine = nbtrain.finetune(**SST2, max_steps=1), ["a fine film"], get_engine("finetune")
    predictor = engine.predictor(str(run.export(_scratch("export"))), "cpu", {})
    ours, own = (
        statistics.median(_seconds(work) for _ in range(21))
        for work in (lambda: run.predict(texts), lambda: predictor.predict(engine.inputs(texts)))
    )  # type: ignore[attr-defined]
    report("ms that a warm predict adds to the model's own time", 1000 * (ours - own), most=50)
    model = ServedModel("benchmark", "finetune", "distilbert/distilgpt2", {})
    first = [
        _seconds(lambda: next(model.stream("play", (["Once upon a time"], {"max_new_tokens": 1}), {})))
        for _ in range(6)
    ]
    report("seconds to warm distilgpt2's first token", statistics.median(first[1:]), most=0.5)


def panel_cost() -> None:
    """A run with its panel following it, against its stage called from a script with nothing reported."""
    given = SST2 | {"max_steps": 600, "eval_every": 999}
    script = f"""
import json, sys; sys.path.append({sys.path[-1]!r})
from in_process import finetune
import tempfile
with tempfile.TemporaryDirectory() as scratch:
    print(json.dumps(finetune(folder=scratch + "/work", **{given!r}).events))"""
    watched, bare, shares = [], [], []
    for _ in range(TURNS):
        run = nbtrain.finetune(**given, fresh=True)
        panel = run.panel()
        shares.append(_share_of_watching(run))
        watched.append(training_seconds(read_events(run.wait().path / "events.jsonl")))
        panel.close()
        bare.append(
            training_seconds(json.loads(subprocess.check_output([sys.executable, "-c", script]).splitlines()[-1]))
        )
    report_ratio("time with a panel over time bare", watched, bare, most=1.03)
    report("CPU time of the kernel and the supervisor, as % of the worker's", 100 * statistics.median(shares), most=3)


def _share_of_watching(run: Any) -> float:
    """Steadier than time by the clock, which varies by more than a panel costs."""
    while "lr" not in run.history and run.status in ("queued", "running"):
        time.sleep(0.5)
    state = run._folder.state()
    processes = [psutil.Process(pid) for pid in (os.getpid(), state["supervisor"], state["workers"][0])]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(4)
    kernel, supervisor, worker = (
        sum(process.cpu_times()[:2]) - earlier for process, earlier in zip(processes, before, strict=True)
    )
    return float((kernel + supervisor) / worker)


def sidebar() -> None:
    from lab import jupyterlab

    root = _scratch("many")
    for number in range(500):
        _made_up_run(root / "nbtrain_runs" / f"run-{number}")
    with chdir(root), jupyterlab() as server:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def ask() -> None:
            assert len(json.load(opener.open(f"{server.url}nbtrain/api/runs?token={server.token}"))["runs"]) == 500

        opener.open(f"{server.url}api/status?token={server.token}")
        time.sleep(5)  # The server is still starting other extensions.
        report("ms to list 500 runs, the first time", 1000 * _seconds(ask), most=200)
        report("ms after that", 1000 * statistics.median(_seconds(ask) for _ in range(9)), most=200)


def flat_memory() -> None:
    folder = _made_up_run(_scratch("long") / "run")
    panel, sizes = nbtrain.Run(folder).panel(), []
    for start in range(0, 300_000, 3000):
        _log_steps(folder, range(start, start + 3000))
        panel._push()
        sizes.append(psutil.Process().memory_info().rss)
    report("MB that a kernel gains from event 30,000 to 300,000", (sizes[-1] - sizes[9]) / 1e6, most=5)


def ten_times_the_data() -> None:
    """Reading, cleaning and splitting, by --check. Each copy of a row gets its own number, so that rows differ."""
    folder = _scratch("tables")
    (folder / "image.png").write_bytes(samples.make("scenes")["image"][0])
    tables = {
        "finetune": "reviews",
        "rlhf": "preferences",
        "widedeep": "clicks",
        "nmt_compress": "phrases",
        "caption": "phrases",
    }
    for engine, name in tables.items():
        seconds, sample = [], samples.make(name)[:500]
        for rows in (500, 500, 5000) if engine == "caption" else (500, 10_000, 100_000):
            frame = pd.concat([sample] * (rows // 500), ignore_index=True)
            frame[frame.columns[0]] += " " + frame.index.astype(str)
            if engine == "caption":
                frame = pd.DataFrame({"image": frame.index.astype(str) + ".png", "caption": frame["en"]})
                for path in (folder / image for image in frame["image"] if not (folder / image).exists()):
                    path.hardlink_to(folder / "image.png")
            frame.to_csv(folder / "table.csv", index=False)
            seconds.append(_seconds(lambda: getattr(nbtrain, engine)(folder / "table.csv", check=True)))  # noqa: B023
        report(f"{engine}: time for {rows:,} rows over that for a tenth", seconds[2] / seconds[1], most=13)


if __name__ == "__main__":
    main(
        in_the_browser, first_run, first_run_few_rows, warm_model, panel_cost, sidebar, flat_memory, ten_times_the_data
    )
