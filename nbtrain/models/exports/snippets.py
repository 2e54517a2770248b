"""The code that a model card shows. It is also the code that checks the export, so it is known to run."""

import json
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, is_out_of_memory
from nbtrain.core.files import read_json
from nbtrain.core.text import shortened
from nbtrain.models import bases
from nbtrain.models.exports.record import ADAPTER_FILE, GGUF_FILE, MODELFILE, SOURCE

QUANTIZATION_FILE = "quantization.json"
_WITHOUT_CPU_KERNEL = """\
for layer in base.modules():  # bitsandbytes' faster kernel for some CPUs rounds to bf16, and fails on some widths.
    layer.support_avx512bf16_for_cpu = False
"""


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


def through_nbtrain(example: Any, task: str | None, notes: str = "", runtime: str = "nbtrain") -> Usage:
    code = """\
import nbtrain

model = nbtrain.open_model(folder)

def predict(inputs, **settings):
    return model.predict(inputs, **settings)["prediction"].tolist()
"""
    return Usage(runtime, ("nbtrain",), code, example, task, notes, is_standalone=False)


def loading_code(export: Path, format: str, auto_class: str, trusted: bool, reader: str = "tokenizer") -> str:
    """Defines `model`, and the `reader`: tokenizer or processor."""
    trust = ", trust_remote_code=True" if trusted else ""
    tokenizer = f"{reader} = transformers.Auto{reader.title()}.from_pretrained(folder{trust})\n"
    if format != "adapter":
        model = f"model = transformers.{auto_class}.from_pretrained(folder, use_kernels=False{trust})\n"
        return f"import transformers\n\n{tokenizer}{model}"
    adapter, settings = read_json(export / ADAPTER_FILE), read_json(export / SOURCE / QUANTIZATION_FILE)
    beside = read_json(export / bases.RECORD).get("relative")
    arguments = [f"folder + {'/' + beside!r}" if beside else repr(adapter["base_model_name_or_path"])]
    arguments += [f"revision={adapter['revision']!r}"] if adapter.get("revision") else []
    arguments += [f'config=transformers.AutoConfig.from_pretrained(f"{{folder}}/{SOURCE}"{trust})']
    if settings:
        keywords = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        arguments.append(f"quantization_config=transformers.BitsAndBytesConfig({keywords})")
    arguments.append(f'dtype="auto", ignore_mismatched_sizes=True, use_kernels=False{trust}')
    listed = "".join(f"    {argument},\n" for argument in arguments)
    code = (
        f"import peft\nimport transformers\n\n{tokenizer}base = transformers.{auto_class}.from_pretrained(\n{listed})\n"
    )
    if settings and settings.get("load_in_4bit"):
        code += _WITHOUT_CPU_KERNEL
    if (export / "generation_config.json").exists():
        code += "base.generation_config = transformers.GenerationConfig.from_pretrained(folder)\n"
    return f"{code}model = peft.PeftModel.from_pretrained(base, folder).get_base_model()\n"


def pipeline_code(export: Path, format: str, auto_class: str, trusted: bool, task: str) -> str:
    """Defines `pipe`."""
    if format == "adapter":
        loading = loading_code(export, format, auto_class, trusted)
        return f'{loading}pipe = transformers.pipeline("{task}", model, tokenizer=tokenizer)\n'
    trust = ", trust_remote_code=True" if trusted else ""
    pipe = f'pipe = transformers.pipeline("{task}", folder, model_kwargs={{"use_kernels": False}}{trust})\n'
    return f"import transformers\n\n{pipe}"


def generation_defaults(export: Path) -> dict[str, Any]:
    """What makes the pipeline write as the run does. Left to itself it samples, whatever the model's settings say."""
    samples = bool(read_json(export / "generation_config.json", {}).get("do_sample"))
    return {
        "max_new_tokens": 50,
        "do_sample": samples,
        "return_full_text": False,
        "clean_up_tokenization_spaces": False,
    }


def packages_of(format: str) -> tuple[str, ...]:
    return ("peft", "transformers", "torch") if format == "adapter" else ("transformers", "torch")


def run(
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


def gguf_usage(example: Any, stop: str | None) -> Usage:
    stopping = f"\n\nGive llama-server's requests `stop: {json.dumps([stop])}`. The Modelfile has that." if stop else ""
    commands = f"""\
It needs llama.cpp or Ollama. To serve it, in this folder:

```sh
llama-server --model {GGUF_FILE} --jinja
ollama create my-model --file {MODELFILE} && ollama run my-model
```{stopping}"""
    return replace(through_nbtrain(example, "text-generation", commands, "llama.cpp"), tags=["gguf"])
