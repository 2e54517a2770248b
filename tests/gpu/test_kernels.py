"""What runs on a GPU: which precision, shapes and products, and that the plan and the export's check know it."""

import copy
from pathlib import Path

import families
import pandas as pd
import pytest
import released
import torch
from exported import QUICK, assert_agrees
from in_process import finished_run, serve_here

import nbtrain
from nbtrain.data import samples
from nbtrain.engines.nmt_compress import ctranslate2
from nbtrain.engines.nmt_compress.train import variant
from nbtrain.engines.nmt_compress.translator import Translator
from nbtrain.engines.rlhf.setup import load_actor
from nbtrain.models.loading import Use
from nbtrain.models.rollout.rollout import Rollout
from nbtrain.models.rollout.sampling import Sampling

pytestmark = pytest.mark.gpu
PROMPTS = [[5 + row, 6, 7, 8, 9][: 2 + row % 4] for row in range(12)]


@pytest.mark.parametrize(("family", "overflows"), [("gemma3_text", True), ("t5", True), ("llama", False)])
def test_the_plan_counts_the_precision_that_will_run(family, overflows, has_bf16):
    task = "seq2seq" if family == "t5" else "lm"
    data = samples.make("summaries" if family == "t5" else "fables")[:30]
    given = {"task": task, "model": families.build(family, "model"), "check": True}
    plans = {name: nbtrain.finetune(data, precision=name, **given).memory["total"] for name in ("auto", "fp32", "fp16")}
    assert plans["fp32"] != plans["fp16"] and plans["auto"] == plans["fp32" if overflows and not has_bf16 else "fp16"]


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_shared_keys_reach_only_a_kernel_that_takes_them(precision, pretend, has_bf16):
    options = {"task": "lm", "model": families.build("llama", "model"), "block_size": 16, "max_steps": 1}
    finished_run("runs", "finetune", samples.make("fables")[:20], precision=precision, device="cuda", **options)
    shares_keys = any(call.query[1] != call.key[1] for call in pretend.attention_calls)
    assert pretend.attention_calls and shares_keys == (has_bf16 and precision == "auto")


def test_decoding_has_few_shapes_and_the_replies_of_the_cpu(pretend):
    model = load_actor(families.build("llama", "model"), False, Use.predicting("cuda")).eval()
    sampling = Sampling(20, range(0, 608, 9), do_sample=False)
    expected = [reply.tokens for reply in Rollout(copy.deepcopy(model).cpu()).sample(PROMPTS, sampling)]
    rollout = Rollout(model)
    assert rollout.refusal is None and len(set(map(len, expected))) > 4
    pretend.attention_calls.clear()
    assert [reply.tokens for reply in rollout.sample(PROMPTS, sampling)] == expected
    assert len(pretend.attention_calls) <= 6

    pretend.attention_calls.clear()
    model.generate(torch.tensor(PROMPTS[:1], device="cuda"), min_new_tokens=5, max_new_tokens=5)
    assert [call.key[2] for call in pretend.attention_calls if call.may_use_cudnn] == [len(PROMPTS[0])]


def test_a_4_bit_matrix_is_not_written_out_for_each_token(pretend):
    use = Use("cuda", is_frozen=True, predicts=True, quantize="4bit")
    model = load_actor(families.build("llama", "model"), False, use).eval()
    ids = torch.tensor([PROMPTS[3]], device="cuda")
    with torch.no_grad():
        whole, cache = model(ids).logits[0, -1], model(ids[:, :-1]).past_key_values
        assert "dequantize_4bit" in pretend.operations
        pretend.operations.clear()
        assert torch.allclose(model(ids[:, -1:], past_key_values=cache).logits[0, -1], whole, atol=1e-4)
    assert "dequantize_4bit" not in pretend.operations


def test_an_export_is_compared_with_the_run_in_its_own_precision(monkeypatch, request):
    """With random weights many tokens are about as likely, so replies in 16 bits soon part from those in 32."""
    request.addfinalizer(serve_here(monkeypatch, "cuda"))
    rows = pd.DataFrame({"prompt": [f"Why {n} {n * n}?" for n in range(40)], "chosen": "No."})
    given = {"model": families.build("llama", "model", torch.bfloat16, initializer_range=0.3), "lora": 2, "eval": 0.2}
    run = finished_run("runs", "rlhf", rows, **QUICK | given | {"max_steps": 1, "lr": 1e-4})
    assert_agrees(run.export("merged", variant="sft", check_rows=4), "transformers' pipeline")
    assert_agrees(run.export("adapter", format="adapter", check_rows=4), "peft")


def test_ctranslate2_is_tried_on_a_sentence_before_it_is_trusted(monkeypatch):
    library = ctranslate2._library()
    real = library.Translator

    class WithoutCublas:
        def translate_batch(self, *_, **__):
            raise RuntimeError("Library libcublas.so.12 is not found or cannot be loaded")

    def translator(folder, device, **settings):
        return WithoutCublas() if device == "cuda" else real(folder, device, **settings)

    monkeypatch.setattr(library, "Translator", translator)
    monkeypatch.setattr(library, "get_cuda_device_count", lambda: 1)
    released.unpack(Path("released"))
    teacher = Translator.load(str(next(Path("released/done").glob("*/*/stages/base/models/base"))), "cuda")
    assert variant._fastest(teacher, torch.device("cuda"))(["The dog."]) == teacher.translate(["The dog."])
    ctranslate2.convert(teacher, Path("converted"), "float32")
    converted = ctranslate2.Converted(Path("converted"), "cuda")
    assert converted.device == "cpu" and len(converted.translate(["The dog."])) == 1


def test_loading_asks_the_hub_for_no_kernel(monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    model = load_actor(families.build("llama", "model"), False, Use.predicting("cuda"))
    assert model.device.type == "cuda" and not getattr(model, "use_kernels", False)
