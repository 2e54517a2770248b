"""Chat with a tuned model in a terminal."""

from pathlib import Path

from nbtrain.api.functions import open_run
from nbtrain.core.errors import InputError
from nbtrain.core.text import say, without_escapes
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.kernels_support.serving.run_models import served_model
from nbtrain.kernels_support.store.folder import ACTIVE
from nbtrain.models.folders import engine_of, format_of

_DECODING = {"do_sample": True, "temperature": 0.8, "top_p": 0.95}
# The end of a reply may turn out to be an invented human turn, so printing keeps this far behind.
_HELD_BACK = 24


def chat(target: str) -> None:
    """`target` is NAME[/variant], or an exported folder."""
    model = _find(target)
    setup = model.call("playground")
    if setup["mode"] not in ("chat", "generate"):
        raise InputError(f"{target} is not a language model, so there is nothing to chat with.")
    decoding = _DECODING | setup.get("controls", {}).get("start", {})
    say("Type a message. clear starts again, and quit ends the chat.")
    turns: list[str] = []
    while True:
        try:
            message = input("You: ").strip()
        except EOFError:
            return
        if message == "quit":
            return
        if message == "clear":
            turns = []
        elif message:
            turns = [*turns, message] if setup["mode"] == "chat" else [message]
            turns.append(_reply(model, turns, decoding))


def _reply(model: ServedModel, turns: list[str], decoding: dict[str, object]) -> str:
    text, printed = "", 0
    print("Model: ", end="", flush=True)
    for update in model.stream("play", (turns, decoding), {}):
        text = (
            update["replies"][0] if "replies" in update else (text + update.get("token", {}).get("text", "")).lstrip()
        )
        if len(text) - _HELD_BACK > printed:
            print(without_escapes(text[printed:-_HELD_BACK]), end="", flush=True)
            printed = len(text) - _HELD_BACK
    print(without_escapes(text[printed:]))
    return text


def _find(target: str) -> ServedModel:
    for folder in (Path(target).resolve(), Path(target).resolve() / "actor"):
        if format_of(folder) == "gguf":
            raise InputError(f"{target} is a GGUF export. Its README.md has the commands that chat with it.")
        if (folder / "config.json").exists() or format_of(folder) == "adapter":
            return ServedModel(str(folder), engine_of(folder) or "rlhf", str(folder), {})
    name, _, variant = (target, "", "") if Path(target, "run.json").exists() else target.partition("/")
    run = open_run(name)
    return served_model(run._folder, variant or None, live=run.status in ACTIVE)
