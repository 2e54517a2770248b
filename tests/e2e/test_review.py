"""The Results and Review tabs of a real cross-validated run, in JupyterLab."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import FOODS, HOSTILE, WEATHER, until
from lab import command, evaluate, notebook_page, pasted, restart
from playwright.sync_api import expect

import nbtrain

pytestmark = pytest.mark.browser


@pytest.mark.wide
def test_labels_are_reviewed_by_keyboard(bert):
    random, things = np.random.default_rng(0), np.array([*FOODS, *WEATHER, "fox", "owl", "hare", "map", "boot", "bell"])
    about = random.choice(things, 560)
    labels = np.where(np.arange(560) % 12, about, np.roll(about, 1))
    texts = [f"the {thing} was fine {HOSTILE[:4]} {number}" for number, thing in enumerate(about)]
    frame = pd.DataFrame({"text": texts, "label": labels})
    given = {"model": bert, "folds": 2, "epochs": 15, "lr": 5e-3, "eval_every": 999, "name": "noisy"}
    run = nbtrain.finetune(frame, **given).wait()
    suspects = run.suspects

    with notebook_page("import nbtrain; panel = nbtrain.open_run('noisy').panel(); panel") as page:
        panel = page.locator(".jp-Notebook .nbt").first
        expect(panel.locator(".nbt-message", has_text="out of fold")).to_contain_text("on 560 rows) out of fold")
        panel.get_by_role("tab", name="Results").click()
        panel.get_by_role("slider", name="Confidence threshold").fill("3")
        threshold = float(panel.locator(".nbt-coverage pre").inner_text().rpartition("=")[2].strip('") \n'))
        expect(panel.locator(".nbt-coverage output")).to_contain_text(
            f"({(run.predictions['confidence'] >= threshold).sum()})"
        )
        answered = pasted(
            page, panel.locator(".nbt-coverage pre").inner_text(), "float({}.eval('truth == prediction').mean())"
        )
        expect(panel.locator(".nbt-coverage output")).to_contain_text(f"{float(answered):.1%} of those")
        pair = panel.locator(".nbt-confusion + .nbt-scroll tbody tr").first
        truth, prediction = pair.locator("td").all_inner_texts()[:2]
        pair.get_by_role("button").click()
        rows = run.predictions.query(f"truth == {truth!r} and prediction == {prediction!r}").index.tolist()
        until(lambda: evaluate(page, "str(panel.selection.index.tolist())") == repr(str(rows)))

        panel.get_by_role("tab", name="Review").click()
        expect(panel.locator(".nbt-review .nbt-output")).to_have_text(suspects["text"].iloc[0])
        page.keyboard.type("rkdd")
        until(lambda: run.suspects["decision"][:4].tolist() == ["relabel", "keep", "drop", "drop"])
        page.keyboard.type("u")
        until(lambda: run.suspects["decision"][:4].fillna("").tolist() == ["relabel", "keep", "drop", ""])
        page.route("**/nbtrain/api/**", lambda route: route.abort())  # The kernel then saves them.
        page.keyboard.type("lbel\n")
        # Playwright runs a route only while it is being waited on.
        until(lambda: page.wait_for_timeout(50) or run.suspects["decision"].fillna("").iloc[3] == "relabel")
        expect(panel.locator(".nbt-review")).to_contain_text("1 kept, 2 relabelled, 1 dropped")
        assert pasted(page, panel.locator(".nbt-review pre").inner_text(), "len({})") == "559"
        panel.get_by_role("tab", name="Results").click()  # The same tables have now come from the kernel too.
        assert panel.get_by_role("slider", name="Confidence threshold").input_value() == "3"

    corrected = run.corrected
    assert corrected["label"][suspects.index[[0, 3]]].tolist() == [suspects["prediction"].iloc[0], "bell"]
    assert corrected.index.equals(frame.index.drop(suspects.index[2]))


@pytest.mark.wide
def test_rows_are_labelled_by_keyboard_and_no_key_reaches_the_notebook(encoder):
    pd.DataFrame({"text": [f"the {thing} was fine {HOSTILE[:4]}" for thing in (*FOODS, *WEATHER)]}).to_csv(
        "rows.csv", index=False
    )
    with notebook_page(f"labels = %label rows.csv --classes food,weather --model {encoder}", "kept = 1") as page:
        panel = page.locator(".nbt-labelling")
        panel.locator(".nbt-output").click()
        texts = []
        for keys in ("1", "2", "s", "lsport\n"):
            texts.append(panel.locator(".nbt-output").inner_text())
            page.keyboard.type(keys)
        expect(panel).to_contain_text("3 of")
        page.keyboard.type("ujddm")
        expect(panel.locator(".nbt-output")).to_have_text(texts[-1])
        expect(panel).to_contain_text("2 of")
        assert len(set(texts)) == 4 and page.locator(".jp-CodeCell").count() == 3
        page.keyboard.press("Control+s")
        until(lambda: page.wait_for_timeout(50) or "2 of" in Path("test.ipynb").read_text())

        restart(page)
        command(page, "notebook:run-all-cells")
        found = "str(labels.labelled.sort_values('label')['text'].tolist())"
        until(lambda: evaluate(page, found) == repr(str(texts[:2])))
