"""Installing as a user would: into a new environment outside the checkout, with no Node."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import PROJECT, easy

from nbtrain.core.text import without_escapes


@pytest.mark.wide
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_has_both_extensions_and_trains(way, bert):
    def run(*command, **settings):
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    for name in ("nbtrain", "demo_notebooks", "jupyter-config", "labextension"):
        shutil.copytree(PROJECT / name, Path("source", name), ignore=shutil.ignore_patterns("node_modules"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(PROJECT / name, "source")
    if way == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source")
        [target] = Path.cwd().glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
            run("git", *command.split(), cwd="source")
        target = f"git+{Path('source').absolute().as_uri()}"

    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python = Path("env/bin/python").absolute()
    Path("tools").mkdir()
    Path("tools/git").symlink_to(shutil.which("git"))
    bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    bare |= {"PATH": f"{python.parent}:{Path('tools').absolute()}"}
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target, env=bare)
    # The gigabytes of dependencies are borrowed. Our own editable install is not, since its .pth file is not read.
    [packages] = Path("env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree("source")

    assert "nbtrain v0.1.0 enabled OK" in without_escapes(
        run(python, "-m", "jupyterlab.labextensions", "list", env=bare)
    )
    listed = without_escapes(run(python, "-m", "jupyter_server", "extension", "list", env=bare))
    assert "nbtrain.server enabled" in listed
    easy().to_csv("data.csv", index=False)
    cell = f'%load_ext nbtrain\nrun = %finetune data.csv --model "{bert}" --lr 3e-3 --max-steps 40\n'
    cell += "import nbtrain; print(nbtrain.__file__, run.metrics['accuracy'] > 0.9)"
    Path("cell.ipy").write_text(cell)
    assert f"{packages}/nbtrain/__init__.py True" in run(python, "-m", "IPython", "cell.ipy", env=bare)
    assert len(list(packages.glob("nbtrain/demo_notebooks/*"))) == len(list(PROJECT.glob("demo_notebooks/*.ipynb")))
