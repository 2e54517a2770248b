"""GGUF exports in llama.cpp and Ollama."""

import json
import sys
from pathlib import Path

import families
import pandas as pd
import psutil
import pytest
import tiny_models
import torch
import transformers
from exported import assert_agrees, predict_of_card, put_on_path, record_of
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import nbtrain
from nbtrain import InputError
from nbtrain.export.formats.gguf import write_gguf
from nbtrain.export.formats.gguf_runtimes import LlamaCpp, LocalServer, Ollama
from nbtrain.export.formats.pretrained import Gguf, Loaded

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "It's 12345 o'clock,  Zürich!\n\nOK?"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "I'LL ask the fox"},
]
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    '<mask>{{ turn.role }}"""{{ \'{{\' }}\n{{ turn.content }}</s>\n{% endfor %}'
    '{% if add_generation_prompt %}<mask>assistant"""{{ \'{{\' }}\n{% endif %}'
)
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def tokenizer_like(kind):
    special, texts = ["<s>", "<pad>", "</s>", "<mask>"], [*tiny_models._texts()[::20], *[str(CHAT)] * 50]
    if kind == "pieces":
        backend = Tokenizer(models.BPE(byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.train_from_iterator(texts[:-50], trainers.BpeTrainer(vocab_size=340, special_tokens=special))
        described = json.loads(backend.to_str())
        vocabulary = described["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        described["pre_tokenizer"]["split"] = False
        backend = Tokenizer.from_str(json.dumps(described))
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        bytes_alone = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        steps = {
            "smollm": [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)],
            "llama-bpe": [pre_tokenizers.Split(Regex(WORDS.replace("DIGITS", "{1,3}")), "isolated"), bytes_alone],
            "qwen2": [pre_tokenizers.Split(Regex(WORDS.replace("DIGITS", "")), "isolated"), bytes_alone],
            "unknown": [pre_tokenizers.Punctuation(), bytes_alone],
        }
        backend = Tokenizer(models.BPE())
        # Learned across all boundaries but spaces, so that cutting in another way gives other tokens.
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "merged_with_next"), bytes_alone])
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(
            texts, trainers.BpeTrainer(vocab_size=600, special_tokens=special, initial_alphabet=alphabet)
        )
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps[kind]), decoders.ByteLevel()
        backend.normalizer = normalizers.NFC() if kind == "qwen2" else None
    if kind in ("pieces", "llama-bpe"):
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **names)


def written(family, kind, quantization=None, **changes):
    torch.manual_seed(0)
    config = families.config(family, initializer_range=0.3, **changes)
    model, tokenizer = families.auto_class(family).from_config(config).eval(), tokenizer_like(kind)
    for name, weight in model.named_parameters():  # Fresh biases and norms would hide a mix-up of them.
        weight.data += 0.2 * torch.randn_like(weight) * name.endswith(("bias", "norm.weight"))
    folder = Path("out").absolute()
    Gguf().write(Loaded(model, tokenizer, is_chat=True), folder, "float16", quantization)
    return folder, model, tokenizer


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        (
            "llama",
            "llama-bpe",
            {"rope_parameters": LLAMA3 | {"rope_theta": 500.0, "original_max_position_embeddings": 32}},
        ),
        ("llama", "smollm", {"tie_word_embeddings": True, "quantization": "q8_0"}),
        ("mistral", "pieces", {"sliding_window": None, "head_dim": 16}),
        (
            "qwen2",
            "qwen2",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
        ),
        ("qwen3", "qwen2", {}),
    ],
)
def test_llama_cpp_gets_the_same_tokens_and_probabilities(family, kind, changes, monkeypatch):
    put_on_path(monkeypatch, "llama-server")
    folder, model, tokenizer = written(family, kind, **changes)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    runtime = LlamaCpp(folder)
    assert runtime.token_ids(CHAT) == ids
    positions = list(range(1, len(ids), 2))
    expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)[[at - 1 for at in positions], ids[1::2]]
    found = torch.tensor([log_p for log_p, _ in runtime.log_probabilities(ids, positions)])
    assert expected.std() > 1 and (found - expected).abs().mean() < (0.15 if "quantization" in changes else 0.01)


def test_ollama_renders_a_conversation_as_the_chat_template_does(monkeypatch):
    put_on_path(monkeypatch, "ollama")
    folder, _, tokenizer = written("llama", "llama-bpe")
    server = Ollama(folder).server
    for chat in (CHAT, CHAT[1:], CHAT[1:2]):
        asked = {"model": "export", "messages": chat, "stream": False, "options": {"num_predict": 1}}
        rendered = server.request("/api/chat", asked | {"_debug_render_only": True})["_debug_info"]["rendered_template"]
        assert f"<s>{rendered}" == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert server.request("/api/chat", asked)["prompt_eval_count"] == len(ids)


def test_a_tokenizer_that_llama_cpp_has_no_name_for_is_refused():
    with pytest.raises(InputError, match=r"cuts words.*convert_hf_to_gguf"):
        written("llama", "unknown")


@pytest.mark.wide
def test_a_tuned_model_replies_alike_and_stops_by_itself_in_both(run_of, monkeypatch):
    put_on_path(monkeypatch, "llama-server", "ollama")
    monkeypatch.setenv("OLLAMA_HOST", "ignored.invalid")
    run, before = run_of("parrot"), set(psutil.Process().children(recursive=True))
    folder = run.export("out", format="gguf")
    assert assert_agrees(folder, "llama.cpp", "Ollama")["metric"] == "perplexity"
    assert not [child for child in set(psutil.Process().children(recursive=True)) - before if "llama" in child.name()]
    chat = [{"role": "user", "content": "the soup was fine"}]
    assert Ollama(folder).reply(chat, {"max_new_tokens": 100}) == (" It was food.", True)
    assert predict_of_card(folder)([chat]) == [run.generate(chat)] == ["It was food."]
    rows = pd.DataFrame({"prompt": ["the soup was fine"], "chosen": ["It was 北."]})
    assert nbtrain.open_model(folder).evaluate(rows) == pytest.approx(run.evaluate(rows), rel=0.02)


def test_a_language_model_and_a_machine_with_no_runtime(run_of, monkeypatch, capsys):
    put_on_path(monkeypatch, "llama-server")
    check = record_of(run_of("lm").export("out", format="gguf", dtype="float32", check_rows=3))["checks"][0]
    assert check["export"] == pytest.approx(check["run"], rel=1e-3) and check["rows"] == 3
    put_on_path(monkeypatch)
    folder = run_of("lm").export("out", format="gguf", quantization="q8_0")
    said = "Not checked: neither llama-server nor ollama is on PATH."
    assert said in capsys.readouterr().err and said in (folder / "README.md").read_text()
    with pytest.raises(InputError, match="on PATH"):
        nbtrain.open_model(folder).generate("The fox")


def test_a_server_is_ready_when_its_health_says_so_whatever_it_logs():
    """It listens at once and answers 503 while it loads, as llama-server does."""
    program = """
import http.server, time
began = time.monotonic()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if time.monotonic() - began > 1 else 503)
        self.end_headers()
        self.wfile.write(b'{"status": "ok"}')
http.server.HTTPServer(("127.0.0.1", 0), Handler).serve_forever()
"""
    server = LocalServer("A server")
    server.start([sys.executable, "-c", program], "/health")
    assert server.request("/health") == {"status": "ok"}
    server.close()


@pytest.mark.parametrize(("more", "is_preferred"), [("", False), ("{% if tools %}{{ tools }}{% endif %}", True)])
def test_the_note_on_templates_says_when_ollama_takes_the_models_own(more, is_preferred):
    folder = families.build("llama", "model")
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer_like("qwen2")
    tokenizer.chat_template = more + "{% if messages | length > 3 %}Long.{% endif %}" + TEMPLATE
    [note] = write_gguf(model, tokenizer, Path(), "float16", is_chat=True, stop=None)
    assert "the Modelfile's template differs" in note and ("a recent Ollama" in note) == is_preferred
