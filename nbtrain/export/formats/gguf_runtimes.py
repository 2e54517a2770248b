"""llama.cpp and Ollama, each in a server of its own that no request from another machine reaches."""

import http.client
import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import psutil

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.files import read_json
from nbtrain.models.folders import GGUF_FILE, MODELFILE, SOURCE

GGUF_FAMILIES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
"""llama.cpp's architecture for each."""
LOOPBACK = "127.0.0.1"
# The program takes the shell's place, and is ended once its input closes, however its parent died.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill $$) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_THEIR_SETTINGS = ("LLAMA_", "OLLAMA_")
_START_SECONDS = 600
Prompt = str | list[dict[str, Any]]
PROGRAMS = {"llama.cpp": "llama-server", "Ollama": "ollama"}
CONTEXT_TOKENS = 4096
_SETTINGS = {
    "max_new_tokens": "n_predict",
    "repetition_penalty": "repeat_penalty",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed")},
}
"""transformers' decoding settings, as llama.cpp calls them."""
_DEFAULTS = {"max_new_tokens": 50, "repetition_penalty": 1.0, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0}


def gguf_refusal(reason: str) -> InputError:
    return InputError(
        f"nbtrain writes GGUF for Llama, Mistral, Qwen2 and Qwen3 models, and cannot for this one: {reason}. "
        "Export it with run.export(\"merged\"), and convert that model's folder with the script in llama.cpp's source: "
        "python convert_hf_to_gguf.py merged --outtype f16 --outfile model.gguf"
    )


class LocalServer:
    def __init__(self, name: str) -> None:
        self.name, self.home = name, Path(tempfile.mkdtemp(prefix="nbtrain-runtime-"))
        self.headers = {"Content-Type": "application/json"}
        self.variables = {key: value for key, value in os.environ.items() if not key.startswith(_THEIR_SETTINGS)}
        self.variables["HOME"] = str(self.home)
        self._children: list[subprocess.Popen[bytes]] = []
        self.close = weakref.finalize(self, _end, self._children, self.home)

    def start(self, command: Sequence[str], health: str) -> None:
        """The command binds any free port. It is ready once it answers a request for the path `health`."""
        with (self.home / "log").open("wb") as log:
            child = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self.variables,
                cwd=self.home,
            )
        self._children.append(child)
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready(child, health):
            if child.poll() is not None or time.monotonic() > deadline:
                raise self._failure("did not start")
            time.sleep(0.05)

    def _is_ready(self, child: "subprocess.Popen[bytes]", health: str) -> bool:
        """The port is read from the process itself, since what a server logs changes between its releases."""
        with suppress(psutil.Error, OSError, http.client.HTTPException):
            program = psutil.Process(child.pid)
            for process in (program, *program.children(recursive=True)):  # It may be a script around the server.
                sockets = getattr(process, "net_connections", None) or process.connections  # Colab has psutil 5.
                for socket in sockets("tcp4"):
                    if socket.status == psutil.CONN_LISTEN and socket.laddr.ip == LOOPBACK:
                        self.port = socket.laddr.port
                        return self._exchange(health, None, timeout=5)[0] == http.HTTPStatus.OK
        return False

    def request(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        if not self._children or self._children[0].poll() is not None:  # Its port may be another's by now.
            raise self._failure("has ended")
        try:
            status, text = self._exchange(path, body)
        except (OSError, http.client.HTTPException):
            raise self._failure("stopped answering") from None
        if status != http.HTTPStatus.OK:
            raise InputError(f"{self.name} refused the request: {text[:500]}")
        return json.loads(text)

    def _exchange(self, path: str, body: Mapping[str, Any] | None, timeout: float | None = None) -> tuple[int, str]:
        with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=timeout)) as connection:
            method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, payload, self.headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")

    def _log(self) -> str:
        return (self.home / "log").read_text("utf-8", "replace") if self.home.exists() else ""

    def _failure(self, what: str) -> InputError:
        lines = self._log().strip().splitlines()
        errors = [line for line in lines if re.search("error|failed", line, re.IGNORECASE)]
        self.close()
        return InputError("\n".join([f"{self.name} {what}.", *(errors[:3] or lines[-3:])]))


def _end(children: "list[subprocess.Popen[bytes]]", home: Path) -> None:
    for child in children:
        assert child.stdin
        child.stdin.close()
        try:
            child.wait(10)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
    shutil.rmtree(home, ignore_errors=True)


class Reply(NamedTuple):
    text: str
    ended: bool
    """By itself, and not at the limit of tokens."""


def installed_runtimes() -> list[str]:
    return [name for name, program in PROGRAMS.items() if shutil.which(program)]


def open_runtime(folder: Path, name: str | None = None) -> "GgufRuntime":
    if not (name := name or next(iter(installed_runtimes()), None)):
        raise InputError(f"{folder} is a GGUF file, which needs llama.cpp's llama-server, or ollama, on PATH.")
    return {"llama.cpp": LlamaCpp, "Ollama": Ollama}[name](folder.absolute())


def native_settings(generation: Mapping[str, Any], decoding: Mapping[str, Any]) -> dict[str, Any]:
    """Put `decoding` on top of the model's own `generation` settings, which are transformers' too."""
    given = {name: value for name, value in decoding.items() if value is not None}
    for name in given.keys() - {*_SETTINGS, "do_sample"}:
        known = [*_SETTINGS, "do_sample"]
        raise InputError(f"A GGUF model has no setting {name}.{did_you_mean(name, known)} It has {listing(known)}.")
    own = {name: value for name, value in generation.items() if value is not None and name != "max_new_tokens"}
    settings = _DEFAULTS | own | given
    greedy = {} if settings.get("do_sample") else {"temperature": 0}
    return {theirs: settings[ours] for ours, theirs in _SETTINGS.items() if ours in settings} | greedy


class GgufRuntime(ABC):
    name: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        self._generation = read_json(folder / "generation_config.json", {})
        self._config = read_json(folder / SOURCE / "config.json")
        self.context = min(self._config["max_position_embeddings"], CONTEXT_TOKENS)
        self.server = LocalServer(self.name)

    @abstractmethod
    def reply(self, prompt: Prompt, decoding: Mapping[str, Any], stop: str | None = None) -> Reply:
        """A text is continued as it is, and a conversation goes through the template."""

    def log_probabilities(self, ids: Sequence[int], scored: Sequence[int]) -> list[tuple[float, bool]]:
        """Return the log-probability of the token at each `scored` position, and whether it was the first choice."""
        raise InputError(f"{self.name} cannot score a given text. Put llama.cpp's llama-server on PATH to evaluate.")


class LlamaCpp(GgufRuntime):
    name = "llama.cpp"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        key = self.server.variables["LLAMA_API_KEY"] = secrets.token_hex(16)
        self.server.headers["Authorization"] = f"Bearer {key}"
        command = [PROGRAMS[self.name], "--model", str(folder / GGUF_FILE), "--host", LOOPBACK, "--port", "0"]
        command += ["--ctx-size", str(self.context), "--parallel", "1", "--jinja"]
        self.server.start([*command, "--threads", str(_threads() or -1)], "/health")

    def reply(self, prompt: Prompt, decoding: Mapping[str, Any], stop: str | None = None) -> Reply:
        settings = native_settings(self._generation, decoding) | {"stop": [stop] if stop else []}
        answer = self.server.request("/completion", {"prompt": self.rendered(prompt), **settings})
        return Reply(answer["content"], answer["stop_type"] in ("eos", "word"))

    def rendered(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        tools = {"tools": prompt[0]["tools"]} if "tools" in prompt[0] else {}
        return str(self.server.request("/apply-template", {"messages": prompt, **tools})["prompt"])

    def token_ids(self, prompt: Prompt) -> list[int]:
        return list(self.server.request("/tokenize", {"content": self.rendered(prompt), "add_special": True})["tokens"])

    def log_probabilities(self, ids: Sequence[int], scored: Sequence[int]) -> list[tuple[float, bool]]:
        """The server scores only what it writes, so it is made to write each token. It keeps the prefix cached."""
        results = []
        for position in scored:
            asked = {"prompt": list(ids[:position]), "n_predict": 1, "temperature": 0, "cache_prompt": True}
            found = None
            with suppress(InputError):
                found = self._written(asked, ids[position], 1)
            if found is None:  # It cannot write a token that is part of a character, so all are listed instead.
                [letter] = self.server.request("/tokenize", {"content": "a"})["tokens"][-1:]
                listed = (self._written(asked, letter, self._config["vocab_size"]) or {})["top_logprobs"]
                found = next(one for one in listed if one["id"] == ids[position]) | {"top_logprobs": listed}
            results.append((found["logprob"], found["top_logprobs"][0]["id"] == ids[position]))
        return results

    def _written(self, asked: dict[str, Any], token: int, listed: int) -> dict[str, Any] | None:
        answer = self.server.request("/completion", asked | {"logit_bias": [[token, 1e4]], "n_probs": listed})
        return next(iter(answer.get("completion_probabilities") or ()), None)


class Ollama(GgufRuntime):
    name = "Ollama"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        server, program = self.server, PROGRAMS[self.name]
        server.variables |= {"OLLAMA_HOST": f"{LOOPBACK}:0", "OLLAMA_NO_CLOUD": "1"}
        server.start([program, "serve"], "/api/version")
        created = subprocess.run(
            [program, "create", "export", "--file", str(folder / MODELFILE)],
            env=server.variables | {"OLLAMA_HOST": f"{LOOPBACK}:{server.port}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if created.returncode:
            server.close()
            reason = created.stderr.decode(errors="replace").rpartition("Error:")[2].strip()
            raise InputError(f"Ollama could not read the Modelfile: {reason[-500:]}")

    def reply(self, prompt: Prompt, decoding: Mapping[str, Any], stop: str | None = None) -> Reply:
        """The Modelfile has the stop text."""
        options = native_settings(self._generation, decoding) | {"num_ctx": self.context}
        options["num_predict"] = options.pop("n_predict")
        options |= {"num_thread": _threads()} if _threads() else {}
        asked = {"model": "export", "stream": False, "options": options}
        if isinstance(prompt, str):
            answer = self.server.request("/api/generate", asked | {"prompt": prompt, "raw": True})
            return Reply(answer["response"], answer.get("done_reason") == "stop")
        answer = self.server.request("/api/chat", asked | {"messages": prompt})
        return Reply(answer["message"]["content"], answer.get("done_reason") == "stop")


def _threads() -> int:
    """Neither runtime heeds the variable by which the other libraries are kept to a share of the cores."""
    count = os.environ.get("OMP_NUM_THREADS", "")
    return int(count) if count.isdigit() else 0
