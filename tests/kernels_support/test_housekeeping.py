"""We delete only what we made, and leave nothing half made."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from folders import bare_run, write
from helpers import easy
from in_process import finetune
from safetensors.numpy import save_file

import nbtrain
from nbtrain import InputError, cli
from nbtrain.api import functions
from nbtrain.core.files import new_folder
from nbtrain.export.files import export_target, replacing_export
from nbtrain.kernels_support.store import catalog, housekeeping
from nbtrain.training.tokens import cached_tokens


def export(files, target="out"):
    with replacing_export(export_target(target), print) as scratch:
        for name, text in files.items():
            write(scratch / name, text)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name[0] != ".")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_clean_in_a_home_folder_removes_only_our_caches(monkeypatch):
    monkeypatch.setenv("NBTRAIN_DIR", "home")
    theirs = ["huggingface/hub/a.bin", "pip/http/b", "tokens/github", "features/mine.npy", f"other/{'a' * 20}"]
    for name in theirs:
        write(f"home/.cache/{name}", "x" * 10**6)
    cached_tokens(Path("home/.cache"), "key", lambda: [{"input_ids": [[1] * 5000]}])
    assert functions.cache_size() in functions.clear_cache() and "MB" not in functions.cache_size()
    assert sorted(contents("home/.cache")) == sorted(theirs)


def test_exporting_again_replaces_our_files_and_keeps_theirs_at_any_depth():
    export({"dense/model": "1", "old/weights": "1", "shared/weights": "1"})
    mine = {"dense/assets.extra/warmup": "mine", "shared/notes": "mine", "README.md": "mine"}
    for name in mine:
        write(f"out/{name}")
    export({"dense/model": "2"})
    assert contents("out") == {"dense/model": "2", **mine} and not Path("out/old").exists()
    for clashing in ("shared/notes", "shared/notes/inside"):
        with pytest.raises(InputError, match="would overwrite shared/notes"):
            export({"dense/model": "3", clashing: "3"})
    assert contents("out") == {"dense/model": "2", **mine}


def test_an_export_whose_manifest_lists_whole_folders_loses_nothing(capsys):
    for name, text in {
        "dense/model": "1",
        "table": "1",
        "dense/extra": "mine",
        ".nbtrain-files": "dense\ntable",
    }.items():
        write(f"out/{name}", text)
    export({"dense/model": "2"})
    assert contents("out") == {"dense/model": "2", "dense/extra": "mine"}
    assert "still holds dense/extra" in capsys.readouterr().out


def test_a_name_that_a_run_and_its_copy_share_picks_neither(capsys):
    original = bare_run("first").path
    copy = shutil.copytree(original, f"{original} copy")
    assert cli.main(["rm", "first"]) == 2 and copy in capsys.readouterr().err
    assert cli.main(["rm", copy]) == 0
    assert nbtrain.open_run("first").path == original and not Path(copy).exists()


@pytest.mark.parametrize("text", ["[]", "null", "{", '{"format": "png"}', '{"format": 1, "name": "x"}', "\x00"])
def test_another_programs_run_json_is_neither_listed_nor_removed(text):
    bare_run("ours")
    foreign = write("nbtrain_runs/theirs/run.json", text)
    assert nbtrain.runs().index.tolist() == ["ours"]
    with pytest.raises(InputError, match="is not a run"):
        functions.remove_runs(str(foreign.parent))
    assert foreign.exists()


def test_what_a_killed_process_was_writing_goes_and_what_a_living_one_is_writing_stays():
    run = bare_run("first", status="failed")
    targets = ["nbtrain_runs/second", "out", f"nbtrain_runs/.cache/tokens/{'a' * 20}", f"{run.stage('train')}/models"]
    code = "import os, pathlib, sys; from nbtrain.core.files import new_folder\n"
    code += "blocks = [new_folder(pathlib.Path(name)) for name in sys.argv[1:]]\n"
    subprocess.run(
        [sys.executable, "-c", f"{code}[block.__enter__() for block in blocks]; os.kill(os.getpid(), 9)", *targets]
    )
    theirs = write("nbtrain_runs/.film.mkv.partial")
    assert len(list(Path().rglob("*.partial"))) == 5
    with new_folder(Path("nbtrain_runs/third")) as living:
        functions.clear_cache()
        export({"model": "1"})
        assert set(Path().rglob("*.partial")) == {living, theirs}


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_weights_get_the_usual_mode(umask, mode, bert):
    before = os.umask(umask)
    try:
        with replacing_export(export_target("out"), print) as scratch:
            save_file({"a": np.zeros(1)}, scratch / "model.safetensors")
        if umask == 0o022:
            finetune(easy(rows=20), model=bert, max_steps=1)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path().rglob("*.safetensors")} == {mode}


def test_a_run_starts_where_a_folder_with_an_open_file_cannot_be_renamed(bert, monkeypatch):
    """As on a Windows drive under WSL."""
    rename, statuses = Path.rename, []

    def as_windows_renames(source, target):
        held = [Path(f"/proc/self/fd/{number}").resolve() for number in range(256)]
        if any(path.is_relative_to(source) for path in held):
            raise PermissionError(13, "Permission denied")
        renamed = rename(source, target)
        statuses.extend(folder.state()["status"] for folder, _ in catalog.list_runs(catalog.runs_root()))
        return renamed

    monkeypatch.setattr(Path, "rename", as_windows_renames)
    run = nbtrain.finetune(easy(), model=bert)
    assert statuses == ["running"] and run.stop().status == "stopped"


def test_a_run_that_holds_a_folder_of_the_users_is_not_removed():
    folder = bare_run("kept")
    mine = write(folder.path / "my export/config.json")
    with pytest.raises(InputError, match="holds my export"):
        housekeeping.remove(folder)
    shutil.rmtree(mine.parent)
    housekeeping.remove(folder)
    assert not folder.path.exists()
