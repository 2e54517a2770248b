from pathlib import Path

import pytest
import released
from exported import assert_agrees, record_of
from lab import notebook_page, pasted
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


@pytest.mark.wide
def test_the_control_shows_the_line_that_it_runs_and_what_the_check_found(monkeypatch):
    released.unpack(Path("released"))
    monkeypatch.setenv("NBTRAIN_DIR", str(Path("released/done/classify").absolute()))
    with notebook_page("import nbtrain; nbtrain.open_run(nbtrain.runs().index[0]).panel()") as page:
        control = page.locator(".nbt-export")
        control.locator("summary").click()
        control.get_by_label("Format").select_option("onnx")
        control.get_by_label("Precision").select_option("int8")
        expect(control.locator("pre")).to_contain_text('format="onnx", quantization="int8")')
        control.get_by_label("Format").select_option("transformers")
        control.get_by_label("Precision").select_option("float16")
        control.get_by_label("Folder").fill('my "model"')
        expect(control.locator("pre")).to_contain_text('.export("my \\"model\\"", dtype="float16")')
        control.get_by_role("button", name="Export").click()
        expect(control).to_contain_text("answers are the run's")
        control.get_by_label("Folder").fill("pasted")
        assert pasted(page, control.locator("pre").inner_text()).endswith("pasted')")
    assert record_of('my "model"')["dtype"] == "float16"
    assert_agrees('my "model"', "transformers' pipeline")
