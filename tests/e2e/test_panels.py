"""What a notebook keeps of a panel, and that all of one can be reached, in JupyterLab."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import easy, until
from lab import command, evaluate, kernel_is, notebook_page, save
from playwright.sync_api import expect

import nbtrain

pytestmark = [pytest.mark.browser, pytest.mark.wide]


def saved_when(page, path, is_ready):
    return until(lambda: save(page) or (is_ready(text := Path(path).read_text()) and text))


def test_a_notebook_keeps_what_it_has_shown(bert):
    easy().to_csv("data.csv", index=False)
    flags = f'../data.csv --model "{bert}" --max-steps 30 --lr 3e-3 --wait'
    cells = (
        f"run = %finetune {flags} --name alone",
        f"g = %sweep finetune {flags} --over weight-decay=1e-5,3e-5 --name s",
    )
    with notebook_page(*cells, path="old/test.ipynb") as page:
        alone, sweep = (page.locator(".jp-Notebook .nbt:visible").nth(place) for place in (0, 1))
        expect(sweep.locator(".nbt-runs .nbt-hint")).to_have_text(["done", "done"])
        expect(sweep.get_by_role("cell", name="3e-5", exact=True)).to_be_visible()
        expect(page.locator(".jp-Notebook img:visible")).to_have_count(0)
        expect(page.locator(".jp-toast-message", has_text=re.compile("sweep|s-[12]"))).to_have_text(
            "A sweep has ended: 2 done."
        )
        page.wait_for_function(kernel_is("idle"))

        alone.get_by_role("tab", name="Samples").click()
        slider = alone.get_by_role("slider", name="Training step")
        slider.fill("0")
        slider.press("ArrowRight")
        assert slider.input_value() == "1"
        expect(slider).to_be_focused()
        alone.get_by_text("Export", exact=True).first.click()
        alone.get_by_role("textbox", name="Folder").press("Enter")
        expect(alone).to_contain_text("Exported exports/alone")

        # This is the request that File > Save and Export Notebook As > HTML makes.
        saved_when(page, "old/test.ipynb", lambda text: text.count('"image/png": "') == 2)
        base = page.url.partition("lab/")[0]
        address = f"{base}nbconvert/html/old/test.ipynb?download=true&sanitize_html=true"
        exported = page.evaluate("address => fetch(address).then((answer) => answer.text())", address)
        body = exported.partition("<body")[2]
        assert body.count('src="data:image/png;base64,') == 2 and "<td>3e-5</td>" in body and "alone</b>" in body
        assert not re.search("&lt;/?(p|th|img|style|div|td)", body)

        page.evaluate("() => jupyterapp.serviceManager.sessions.shutdownAll()")
        page.evaluate("() => jupyterapp.shell.currentWidget.dispose()")
        page.evaluate("() => jupyterapp.commands.execute('filebrowser:go-to-path', {path: '/'})")
        Path("old").rename("new")
        page.evaluate(
            "() => void jupyterapp.commands.execute('docmanager:open', "
            "{path: 'new/test.ipynb', kernelPreference: {shouldStart: false, shouldReuse: false}})"
        )
        expect(alone.locator(".nbt-status")).to_have_text("done")
        expect(page.get_by_text("Loading widget").filter(visible=True)).to_have_count(0)
        expect(page.locator(".jp-Notebook img:visible")).to_have_count(0)

        command(page, "nbtrain:show-runs")
        entries = page.locator("#nbtrain-sidebar .nbt-entry")
        entries.get_by_role("button", name="alone").click()
        expect(page.locator("[id^=nbtrain-run-]")).to_be_visible()
        command(page, "application:close")
        expect(page.locator("[id^=nbtrain-run-]")).to_have_count(0)
        expect(page.locator(".jp-Notebook")).to_be_visible()

        for name in ("alone", "s-2"):
            entries.filter(has_text=name).get_by_role("button", name="Delete").click()
            page.locator(".jp-Dialog").get_by_role("button", name="Delete").click()
            expect(entries.filter(has_text=name)).to_have_count(0)
        expect(alone.locator(".nbt-status")).to_have_text("deleted")
        expect(sweep.get_by_role("cell", name="deleted")).to_be_visible()
        text = saved_when(page, "new/test.ipynb", lambda text: "has been deleted" in text and ">deleted<" in text)
        assert "<td>3e-5</td>" in text and "alone: done" in text and text.count('"image/png": "') == 2


def test_many_classes_and_suspects_in_a_narrow_dark_window(bert):
    names = [f"a_class_whose_name_is_as_long_as_a_banks_intent_{number}" for number in range(77)]
    labels = np.random.default_rng(0).choice(names, 1700)
    frame = pd.DataFrame({"text": [f"the soup was fine {number}" for number in range(1700)], "label": labels})
    run = nbtrain.finetune(frame, model=bert, max_steps=2, eval=0.3, name="many").wait()
    # An untrained model offers no suspects, and where they come from is not what is tested.
    queue = json.loads((path := run.path / "stages/train/review.json").read_text())
    rows = [
        {
            "position": n,
            "row": str(n),
            "score": 0.9,
            "texts": [frame["text"][n]],
            "label": labels[n],
            "suggestion": names[0],
        }
        for n in range(1500)
    ]
    path.write_text(json.dumps(queue | {"rows": rows, "total": 1500}))

    with notebook_page("import nbtrain; nbtrain.open_run('many').panel()") as page:
        page.evaluate("() => void jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
        page.set_viewport_size({"width": 900, "height": 1600})
        panel = page.locator(".jp-Notebook .nbt").first
        panel.get_by_role("tab", name="Results").click()
        mistakes = panel.locator(".nbt-confusion + .nbt-scroll")
        assert mistakes.evaluate("list => list.scrollWidth <= list.clientWidth")
        panel.get_by_role("tab", name="Embeddings").click()
        expect(panel.locator(".nbt-legend button")).to_have_count(77)

        panel.get_by_role("tab", name="Review").click()
        shown = panel.locator(".nbt-review .nbt-output")
        for number in range(1, 130):
            page.keyboard.press("ArrowRight")
            expect(shown).to_have_text(f"the soup was fine {number}")
        panel.get_by_role("spinbutton", name="Suspect").fill("1499")
        page.keyboard.press("Enter")
        expect(shown).to_have_text("the soup was fine 1498")
        page.keyboard.type("dk")
        expect(panel).to_contain_text("1 kept, 0 relabelled, 1 dropped.")
        panel.get_by_role("spinbutton", name="Suspect").fill("1499")
        page.keyboard.press("Enter")
        page.keyboard.type("u")
        expect(panel).to_contain_text("1 kept, 0 relabelled, 0 dropped.")

        # With neither a server nor a kernel to save them, decisions wait, also through a reload.
        assert evaluate(page, "1") == "1"
        save(page)
        page.evaluate("() => jupyterapp.serviceManager.sessions.shutdownAll()")
        expect(panel.locator(".nbt-status")).to_have_text("done")
        page.route("**/decide", lambda route: None)
        panel.get_by_role("spinbutton", name="Suspect").fill("1")
        page.keyboard.press("Enter")
        page.keyboard.type("ddddd")
        expect(panel).to_contain_text("0 dropped, and 5 not saved yet")
        page.unroute("**/decide")
        page.reload()
        until(lambda: page.wait_for_timeout(100) or len(run.corrected) == 1695)
