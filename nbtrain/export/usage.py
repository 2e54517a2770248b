"""The code that a model card shows. It is also the code that checks the export, so it is known to run.

It is put together from the files in the folders named snippets. In those, a line `NAME = OTHER = ...` declares blanks,
`if NAME:` keeps one branch by a blank's value, and an import of another snippet stands for that snippet's code.
"""

import ast
import json
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, is_out_of_memory
from nbtrain.core.files import read_json
from nbtrain.core.text import shortened
from nbtrain.models import bases
from nbtrain.models.folders import ADAPTER_FILE, GGUF_FILE, MODELFILE, SOURCE

QUANTIZATION_FILE = "quantization.json"
_PACKAGE = Path(__file__).parents[2]


@dataclass(frozen=True)
class Usage:
    runtime: str
    """What the code runs the model in."""
    packages: tuple[str, ...]
    code: str
    """Given a `folder`, it defines `predict`, which takes a list of inputs and gives a list of answers."""
    example: Any
    """An input that is made up, or text that stands for one."""
    task: str | None = None
    """The hub's name for it."""
    notes: str = ""
    """Markdown on other ways to serve it."""
    is_standalone: bool = True
    """False if the code starts processes of its own, so that the check opens the export as `open_model` does."""
    tags: list[str] = field(default_factory=list)


class Code(str):
    """The value of a blank that is code, and so is not quoted."""


def code_of(snippet: str, **blanks: Any) -> str:
    """Return the code of a snippet, which is named as a module is, with its blanks filled in."""
    imports, parts = _assembled(snippet, blanks, set())
    standard = sorted(line for line in imports if line.split()[1] in sys.stdlib_module_names)
    others = sorted(imports - set(standard), key=lambda line: (line.startswith("from"), line))
    blocks = ["\n".join(standard), "\n".join(others), "".join(parts).strip()]
    return re.sub(r"\n{4,}", "\n\n\n", "\n\n".join(filter(None, blocks))) + "\n"


def _assembled(snippet: str, blanks: Mapping[str, Any], included: set[str]) -> tuple[set[str], list[str]]:
    """Return a snippet's imports, and the rest of it in parts."""
    source = _with_branches_chosen(_PACKAGE.joinpath(*snippet.split(".")).with_suffix(".py").read_text(), blanks)
    lines, imports, parts, done = source.splitlines(keepends=True), set(), [], 0
    for node in ast.parse(source).body:
        text, done = "".join(lines[done : node.end_lineno]), node.end_lineno or 0
        if isinstance(node, ast.ImportFrom) and ".snippets." in (module := node.module or ""):
            if module not in included:
                included.add(module)
                its_imports, its_parts = _assembled(module, blanks, included)
                imports |= its_imports
                parts += [*its_parts, "\n"]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            imports.add(text.strip())
        elif not _is_for_the_reader(node):
            parts.append(_filled(text, blanks))
    return imports, parts


def _is_for_the_reader(node: ast.stmt) -> bool:
    """Say whether a statement is the file's docstring, or declares blanks."""
    value = getattr(node, "value", None)
    return isinstance(value, ast.Constant) and (isinstance(node, ast.Expr) or value.value is Ellipsis)


def _with_branches_chosen(source: str, blanks: Mapping[str, Any]) -> str:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.If) and isinstance(node.test, ast.Name) and node.test.id in blanks:
            lines = source.splitlines(keepends=True)
            start, middle, end = node.lineno - 1, node.body[-1].end_lineno or 0, node.end_lineno or 0
            branch = lines[start + 1 : middle]
            if not blanks[node.test.id]:
                branch = list(dropwhile(lambda line: line.strip() != "else:", lines[middle:end]))[1:]
            kept = [line.removeprefix("    ") for line in branch]
            return _with_branches_chosen("".join([*lines[:start], *kept, *lines[end:]]), blanks)
    return source


def _filled(text: str, blanks: Mapping[str, Any]) -> str:
    """Fill in all blanks at once, so that a user's text is never taken for one."""

    def value(match: re.Match[str]) -> str:
        given = blanks.get(match[0], Code(match[0]))
        return given if isinstance(given, Code) else repr(given)

    return re.sub(r"\b[A-Z][A-Z_]+\b", value, text)


def loading_blanks(export: Path, format: str, auto_class: str, trusted: bool) -> dict[str, Any]:
    """Return the blanks of the snippets that load a Hugging Face model."""
    trust = ", trust_remote_code=True" if trusted else ""
    blanks = {
        "IS_ADAPTER": format == "adapter",
        "IS_ONNX": format == "onnx",
        "AUTO_MODEL": Code(auto_class),
        "FOLDER": Code(f"folder{trust}"),
        "SOURCE": Code(f'f"{{folder}}/{SOURCE}"{trust}'),
    }
    if format != "adapter":
        return blanks
    adapter, quantization = read_json(export / ADAPTER_FILE), read_json(export / SOURCE / QUANTIZATION_FILE, {})
    beside = read_json(export / bases.RECORD).get("relative")
    base = [f"folder + {'/' + beside!r}" if beside else repr(adapter["base_model_name_or_path"])]
    if adapter.get("revision"):
        base.append(f"revision={adapter['revision']!r}")
    if quantization:
        keywords = ", ".join(f"{name}={value!r}" for name, value in quantization.items())
        base.append(f"quantization_config=transformers.BitsAndBytesConfig({keywords})")
    return blanks | {
        "BASE": Code(", ".join(base) + trust),
        "IN_FOUR_BITS": quantization.get("load_in_4bit", False),
        "GENERATES": (export / "generation_config.json").exists(),
    }


def through_nbtrain(example: Any, task: str | None, notes: str = "", runtime: str = "nbtrain") -> Usage:
    code = code_of("nbtrain.export.snippets.own_format")
    return Usage(runtime, ("nbtrain",), code, example, task, notes, is_standalone=False)


def gguf_usage(example: Any, stop: str | None) -> Usage:
    stopping = f"\n\nGive llama-server's requests `stop: {json.dumps([stop])}`. The Modelfile has that." if stop else ""
    commands = f"""\
It needs llama.cpp or Ollama. To serve it, in this folder:

```sh
llama-server --model {GGUF_FILE} --jinja
ollama create my-model --file {MODELFILE} && ollama run my-model
```{stopping}"""
    return replace(through_nbtrain(example, "text-generation", commands, "llama.cpp"), tags=["gguf"])


def generation_defaults(export: Path) -> dict[str, Any]:
    """Return what makes the pipeline write as the run does.

    Left to itself it samples, whatever the model's settings say.
    """
    samples = bool(read_json(export / "generation_config.json", {}).get("do_sample"))
    return {
        "max_new_tokens": 50,
        "do_sample": samples,
        "return_full_text": False,
        "clean_up_tokenization_spaces": False,
    }


def packages_of(format: str) -> tuple[str, ...]:
    return ("peft", "transformers", "torch") if format == "adapter" else ("transformers", "torch")


def run_code(
    code: str, folder: str, inputs: list[Any], extra: list[Any], decoding: dict[str, Any], format: str
) -> tuple[Any, float]:
    """Return the answers to all the inputs, and the seconds taken by those before the `extra` ones, once warm."""
    names: dict[str, Any] = {"folder": folder}
    try:
        exec(compile(code, "the card's code", "exec"), names)
        names["predict"](inputs[:1], **decoding)
        began = time.perf_counter()
        answers = list(names["predict"](inputs, **decoding))
        seconds = time.perf_counter() - began
        if format == "adapter" and _widen(names["model"]):
            answers = list(names["predict"](inputs, **decoding))
        answers += list(names["predict"](extra, **decoding)) if extra else []
    except Exception as error:  # Whatever the runtime raises is a finding, unless another device may have room.
        if is_out_of_memory(error):
            raise
        raise InputError(shortened(f"{type(error).__name__}: {error}", 500)) from None
    finally:
        names.clear()  # Its functions refer to it, so it would hold the model until the next collection.
    return answers, seconds


def _widen(model: Any) -> bool:
    """Have a base of 16 bits or fewer compute as the run does, in no more memory. Return whether it was one."""
    from nbtrain.models.frozen import keep_narrow

    if is_narrow := any(weight.element_size() < 4 for weight in model.parameters()):
        keep_narrow(model, predicts=False)
    return is_narrow
