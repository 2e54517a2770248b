"""The Python environment of a remote machine: what it must hold, and making it there."""

import fcntl
import json
import re
import site
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from nbtrain.core.errors import InputError, counted
from nbtrain.core.files import digest, read_json, write_json
from nbtrain.kernels_support.execution import gpus
from nbtrain.kernels_support.store.folder import tail

# What one side saves with these, the other must load. PyTorch and TensorFlow must suit the machine's driver instead.
_MATCHED = ("cloudpickle", "transformers", "peft", "accelerate", "keras")
_MATCHED_IN_PICKLES = ("numpy", "pandas", "scikit-learn")
_VERSIONS = "import json, nbtrain.kernels_support.execution.launch as it; print(json.dumps(dict(it.versions())))"
_WITHOUT_PIP = (
    "Its Python has no pip. Install python3-venv there or, without root, a Python such as Miniforge's, and link "
    "that as ~/.nbtrain/python."
)
_WITHOUT_PACKAGES = (
    "See that pip can reach a package index there. A conflict with a constraint means that it does not offer the "
    "version which this computer has."
)


def wanted(framework: str, extras: Iterable[str], python_minor: int) -> dict[str, Any]:
    """Return the arguments of `set_up` that give a machine this one's nbtrain with these extras."""
    markers = {"", *(f"extra=={extra}" for extra in extras)}
    lines = (line.partition(";") for line in metadata.requires("nbtrain") or ())
    requirements = {name.strip() for name, _, marker in lines if re.sub("['\" ]", "", marker) in markers}
    pins = []
    for name in (*_MATCHED, *_MATCHED_IN_PICKLES * (python_minor == sys.version_info[1])):
        with suppress(metadata.PackageNotFoundError):
            pins += [f"{name}=={version}" for version in re.findall(r"^[\d.]+$", metadata.version(name))]
    return {"framework": framework, "requirements": sorted(requirements), "pins": pins}


def set_up(
    home: Path,
    variables: dict[str, str],
    tell: Callable[[str], None],
    framework: str,
    requirements: list[str],
    pins: list[str],
) -> dict[str, Any]:
    """Return the `python` of an environment that has the requirements, and its `versions`. It is made at need."""
    folder = home / "environments" / f"{framework}-{digest([sys.prefix, sys.version, pins])[:8]}"
    python, record = str(folder / "bin" / "python"), folder / f"ready-{digest(requirements)}.json"
    if not record.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "setup.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            step = _Steps(folder / "setup.log", lock, variables, tell)
            step("Making an environment", sys.executable, "-m", "venv", "--without-pip", str(folder))
            # A rented machine often comes with the PyTorch that suits it, which saves gigabytes.
            borrowed = "\n".join([site.getusersitepackages(), *site.getsitepackages()])
            (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(borrowed)
            if subprocess.run([python, "-c", "import pip"], capture_output=True).returncode:
                step("Installing pip", python, "-m", "ensurepip", advice=_WITHOUT_PIP)
            (folder / "pins.txt").write_text("\n".join(pins))
            cuda = ["tensorflow[and-cuda]"] * (framework == "tensorflow" and bool(gpus.visible_gpus()))
            pip = [python, "-m", "pip", "install", "--no-input", "--constraint", str(folder / "pins.txt")]
            step("Installing packages", *pip, *requirements, *cuda, advice=_WITHOUT_PACKAGES)
            step("Trying nbtrain", python, "-P", "-c", _VERSIONS)
            write_json(record, json.loads(tail(folder / "setup.log", 2000).splitlines()[-1]))
    return {"python": python, "versions": read_json(record)}


class _Steps:
    def __init__(self, log: Path, lock: IO[str], variables: dict[str, str], tell: Callable[[str], None]) -> None:
        self._log, self._lock, self._variables, self._tell = log, lock, variables, tell

    def __call__(self, doing: str, *command: str, advice: str = "") -> None:
        """A step outlives a cut connection and keeps the lock, so no package is left half installed."""
        with self._log.open("ab") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self._variables,
                pass_fds=[self._lock.fileno()],
                start_new_session=True,
            )
        while process.poll() is None:
            self._tell(_progress(tail(self._log, 4000)) or doing)
            time.sleep(0.2)
        if process.returncode:
            failure = f"{doing} failed. {advice}".strip()
            raise InputError(f"{failure} {self._log} has it all, and it ends:\n{tail(self._log, 800).strip()}")


def _progress(output: str) -> str | None:
    """Return what pip last said that it is doing."""
    said: list[str] = re.findall(r"(?:Collecting|Downloading|Installing collected packages:) .+", output)
    if said and said[-1].startswith("Installing"):
        return f"Installing {counted(said[-1].count(',') + 1, 'package')}"
    return said[-1][:80] if said else None
