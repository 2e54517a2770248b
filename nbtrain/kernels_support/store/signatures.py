"""What in a run's folder makes nbtrain execute something, and whether this user has vouched for it."""

import json
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core import trust
from nbtrain.core.errors import InputError
from nbtrain.kernels_support.store.folder import RunFolder

FUNCTION_FILES = (".pickle", ".json", ".held")
# DeepSpeed unpickles its checkpoints, and the last three start programs elsewhere.
RUN_CODE = ("trust_remote_code", "deepspeed", "hosts", "slurm", "on")


def trust_run(folder: RunFolder) -> None:
    """Sign all that the run holds now."""
    try:
        trust.sign([*_to_resume(folder), _launcher(folder.record())])
    except OSError as error:
        raise InputError(f"The signature cannot be saved in {error.filename}: {error.strerror}.") from None


def sign_own(folder: RunFolder, options: Mapping[str, Any], contents: Mapping[str, bytes]) -> None:
    """Sign what this user has just given: these options and files, and where the run was started from."""
    record = folder.record()
    files = [content for name, content in contents.items() if name.endswith(FUNCTION_FILES)]
    with suppress(OSError):  # Training does not depend on it.
        trust.sign([*files, *_settings(record | {"options": options}, RUN_CODE), _launcher(record)])


def sign_settings(folder: RunFolder) -> None:
    """Sign the options of a trusted run, after this user has changed some."""
    with suppress(OSError):
        trust.sign(_settings(folder.record(), RUN_CODE))


def has_trusted_launcher(folder: RunFolder) -> bool:
    """Return whether the Python and the variables that started the run may be used to resume it."""
    origin = (record := folder.record())["origin"]
    is_ours = origin.get("python") in (None, sys.executable) and "PYTHONPATH" not in origin.get("variables", {})
    return is_ours or trust.is_signed(_launcher(record))


def require_for_resuming(folder: RunFolder) -> None:
    _require(folder, _to_resume(folder))


def require_for_function(folder: RunFolder, path: Path) -> None:
    _require(folder, _function_files(path))


def require_for_machine(folder: RunFolder, host: str) -> None:
    record = folder.record()
    _require(folder, _settings(record | {"options": record["options"] | {"on": host}}, ("on",)))


def require_for_model(folder: RunFolder, model: Path) -> None:
    _require(folder, [*_settings(folder.record(), RUN_CODE[:1]), *trust.code_in(model)])


def refusal(folder: RunFolder) -> InputError:
    return InputError(
        f"This would execute code that is stored with {folder.record()['name']}, and you have not trusted that on this "
        "machine. If you know where the run came from, call run.trust() once, or in a shell: "
        f"nbtrain trust {shlex.quote(str(folder.path))}"
    )


def _require(folder: RunFolder, contents: list[bytes]) -> None:
    if not all(map(trust.is_signed, contents)):
        raise refusal(folder)


def _to_resume(folder: RunFolder) -> list[bytes]:
    record = folder.record()
    functions = [folder.path / given["function"] for given in record["inputs"].values() if "function" in given]
    borrowed = [folder.path / "inputs" / name for name, given in record["inputs"].items() if "run" in given]
    return [
        *_settings(record, RUN_CODE),
        *(content for path in functions for content in _function_files(path)),
        *(content for models in (folder.path / "stages", *borrowed) for content in trust.code_in(models)),
    ]


def _function_files(path: Path) -> list[bytes]:
    files = {path, *(path.with_suffix(suffix) for suffix in FUNCTION_FILES)}
    return [file.read_bytes() for file in files if file.exists()]


def _settings(record: Mapping[str, Any], names: tuple[str, ...]) -> list[bytes]:
    """A hub model's code is named by the model, so a signature holds only for that."""
    options = record["options"]
    models = [value for value in map(options.get, ("model", "tokenizer", "rm_model")) if not str(value).startswith("/")]
    return [_encoded(record, name, options[name], models) for name in names if options.get(name)]


def _launcher(record: Mapping[str, Any]) -> bytes:
    origin = record["origin"]
    return _encoded(record, *map(origin.get, ("python", "variables")))


def _encoded(record: Mapping[str, Any], *values: Any) -> bytes:
    return json.dumps([record["created"], *values], sort_keys=True).encode()
