"""Adapters over a narrow base: what is stored, what it predicts, and what it takes as --model."""

import json
import shutil
from pathlib import Path

import families
import pandas as pd
import peft
import pytest
import torch
import transformers
from helpers import easy, largest_difference, without_dropout
from in_process import InProcess, finetune

from nbtrain import InputError
from nbtrain.data import samples
from nbtrain.engines.rlhf.setup import load_actor, load_scorer
from nbtrain.models import frozen, saving
from nbtrain.models.loading import Use
from nbtrain.models.lora import adapter_of
from nbtrain.models.tokenizers import load_tokenizer
from nbtrain.training import losses
from nbtrain.training.context import Stopped

IDS = torch.arange(10, 30)[None]
PAIRS = pd.DataFrame({"prompt": [f"Why {n}?" for n in range(40)], "chosen": "The fox.", "rejected": "No idea."})
STORY = {
    "data": samples.make("fables")[:30],
    "task": "lm",
    "block_size": 16,
    "max_steps": 6,
    "eval_every": 6,
    "lr": 1e-2,
}


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def narrow(name, **use):
    return load_actor(str(name), False, Use(is_frozen=True, predicts=True, **use))


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2"])
def test_a_frozen_model_stays_in_bf16_and_computes_as_in_float32(family):
    name = families.build(family, "model", torch.bfloat16)
    model, wide = narrow(name), load_actor(name, False)
    assert sum(weight.nbytes for weight in model.parameters()) < 0.53 * 4 * wide.num_parameters()
    torch.testing.assert_close(logits(model), logits(wide))
    with frozen.widened(model):
        torch.testing.assert_close(logits(model), logits(wide))


def test_the_backward_pass_keeps_no_widened_weight():
    model = narrow(families.build("llama", "model", torch.bfloat16)).requires_grad_(False)
    inputs, kept = torch.randn(1, 3, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one.shape) or one, lambda one: one):
        (gradient,) = torch.autograd.grad(model(inputs_embeds=inputs).logits.square().sum(), inputs)
    assert kept and not {(32, 64), (64, 32), (32, 608)} & set(kept)
    wide = load_actor(str(Path("model").absolute()), False)
    torch.testing.assert_close(
        (gradient,), torch.autograd.grad(wide(inputs_embeds=inputs).logits.square().sum(), inputs)
    )


@pytest.mark.parametrize("how", [{"lora": 2}, {"quantize": "4bit"}, {"quantize": "8bit"}])
def test_stages_store_adapters_that_add_up_to_the_model(how, monkeypatch):
    base = families.build("llama", "model", torch.bfloat16)
    given = {"data": PAIRS, "model": base, "stages": "sft,dpo", "lr": 1e-2, "max_steps": 4, "eval_every": 4, **how}
    done = InProcess("rlhf", given).train()
    assert done.metrics["sft_perplexity"] < 0.9 * done.metrics["sft_perplexity_before"]
    assert {path.name for path in Path("work").rglob("*.safetensors")} == {"adapter_model.safetensors"}

    shutil.copytree(done.model("dpo", "actor"), "alone")
    shutil.rmtree("work")
    model = narrow(Path("alone").absolute())
    assert (logits(model) - logits(narrow(base, quantize=how.get("quantize")))).abs().max() > 0.1
    monkeypatch.setattr(saving, "_FILE_BYTES", 1)
    saving.save_model(model, load_tokenizer(base, False), Path("merged"))
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert merged.dtype == torch.float32 and len(list(Path("merged").glob("*.safetensors"))) > 2
    for other in (merged, saving.standalone(model)):
        torch.testing.assert_close(logits(other), logits(model), atol=1e-4, rtol=1e-4)
    if "lora" in how:
        adapter_of(model).write(Path("joined"), model.base)
        theirs = peft.PeftModel.from_pretrained(load_actor(base, False), "joined")
        torch.testing.assert_close(logits(theirs), logits(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["mixtral", "gemma3", "qwen2"])
def test_a_merged_model_has_its_familys_names_on_disk(family):
    model = narrow(families.build(family, "model", torch.bfloat16), quantize="4bit")
    saving.save_model(model, load_tokenizer("model", False), Path("merged"))
    merged, loaded = transformers.AutoModelForCausalLM.from_pretrained("merged", output_loading_info=True)
    assert not loaded["missing_keys"]
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-4, rtol=1e-4)


def test_a_quantised_gpt2_is_merged_the_right_way_round(gpt2):
    model = narrow(gpt2, quantize="8bit")
    torch.testing.assert_close(logits(saving.standalone(model)), logits(model), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits(model), logits(narrow(gpt2)), atol=0.02, rtol=0)


def test_a_quantised_run_resumes_exactly():
    given = STORY | {"model": families.build("llama", "model", torch.bfloat16), "quantize": "4bit", "lora_dropout": 0.1}
    unbroken, broken = InProcess("finetune", given, "unbroken").train(), InProcess("finetune", given, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=3)
    assert largest_difference(unbroken.model(), broken.train().model()) < 1e-7


def test_the_lora_flags_reach_peft(llama):
    done = finetune(**STORY, model=llama, lora=2, lora_alpha=3, lora_dropout=0.2, lora_targets="q_proj,mlp.up_proj")
    config = json.loads((done.model() / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (2, 3, 0.2)
    assert {name.rpartition(".")[2] for name in narrow(done.model()).earlier.pairs} == {"q_proj", "up_proj"}
    with pytest.raises(InputError, match="Did you mean q_proj"):
        finetune(**STORY, folder="other", model=llama, lora=2, lora_targets="qproj")
    for wrong, advice in (({"lora_alpha": 8}, "Add --lora"), ({"revision": "v1"}, "on the hub")):
        with pytest.raises(InputError, match=advice):
            finetune(**STORY, model=llama, **wrong)


@pytest.mark.matrix("settings0")
@pytest.mark.parametrize("settings", [{"use_rslora": True}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_that_peft_saved_is_a_model(settings):
    base = families.build("qwen2", "base")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], alpha_pattern={"down_proj": 3}, **settings)
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    for weight in (weight for weight in theirs.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    theirs.save_pretrained("tuned")
    torch.testing.assert_close(logits(narrow(Path("tuned").absolute())), logits(theirs), atol=1e-4, rtol=1e-4)
    full, adapted = (finetune(**STORY, folder=f"lora-{lora}", model="tuned", lora=lora) for lora in (None, 2))
    assert full.metrics["perplexity_before"] == pytest.approx(adapted.metrics["perplexity_before"], rel=1e-4)
    shutil.rmtree("tuned")
    under = load_actor(str(adapted.model()), False, Use(is_frozen=True), keep_adapter=True)
    with under.disable_adapter():
        torch.testing.assert_close(logits(under), logits(theirs), atol=1e-4, rtol=1e-4)


def test_another_kind_of_adapter_is_refused_with_the_way_on(llama):
    config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama), config).save_pretrained("dora")
    with pytest.raises(InputError, match="merge_and_unload"):
        finetune(**STORY, model="dora")


def test_a_quantised_checkpoint_takes_adapters_and_nothing_else(llama):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["lm_head"])
    transformers.AutoModelForCausalLM.from_pretrained(llama, quantization_config=settings).save_pretrained("packed")
    load_tokenizer(llama, False).save_pretrained("packed")
    with pytest.raises(InputError, match="Add --lora 16"):
        finetune(easy(), model="packed")
    done = finetune(easy(), model="packed", lora=4, lr=1e-2, epochs=6, batch_size=16)
    assert done.metrics["accuracy"] > 0.9
    assert done.predict(["the soup was fine", "the winter was fine"])["prediction"].tolist() == ["food", "weather"]
    config = json.loads(Path("packed/config.json").read_text()) | {"quantization_config": {"quant_method": "gptq"}}
    Path("packed/config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"gptq.*--quantize 4bit"):
        finetune(easy(), folder="other", model="packed", lora=4)


def test_new_tokens_survive_in_an_adapter(llama):
    tokenizer = load_tokenizer(llama, False)
    tokenizer.add_tokens([f"<{number}>" for number in range(5)])
    tokenizer.save_pretrained("larger")
    done = finetune(**STORY, model=llama, tokenizer="larger", lora=2)
    first, second = (narrow(done.model()).lm_head.weight for _ in range(2))
    assert len(first) == 605 and torch.equal(first, second)
    assert torch.equal(first[:600], narrow(llama).lm_head.weight)


def test_an_adapter_never_runs_over_other_weights(bert):
    done = finetune(easy(), model=without_dropout(bert, "base"), lora=2, max_steps=2)
    model = transformers.AutoModelForMaskedLM.from_pretrained(bert)
    for weight in model.parameters():
        weight.data += 1
    model.save_pretrained("base")
    with pytest.raises(InputError, match="have changed since it was trained"):
        done.predictor()
    shutil.rmtree("base")
    with pytest.raises(InputError, match="has gone"):
        done.predictor()


def test_models_on_one_base_hold_it_once():
    name, use = families.build("opt", "model", torch.bfloat16), Use(is_frozen=True, quantize="4bit")
    actor, critic = (load(name, False, use).requires_grad_(False) for load in (load_actor, load_scorer))
    critic.score.weight.data += 1
    before = logits(critic)
    frozen.share_weights(critic, actor)
    held = {weight.data_ptr() for weight in actor.parameters()}
    assert [name for name, weight in critic.named_parameters() if weight.data_ptr() not in held] == [
        "score.weight",
        "score.bias",
    ]
    assert torch.equal(logits(critic), before)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_temperature_without_sampling_is_saved_as_it_is(llama, lora):
    shutil.copytree(llama, "model")
    Path("model/generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9}')
    done = InProcess("rlhf", {"data": PAIRS, "model": "model", "stages": "sft", "max_steps": 1, "lora": lora}).train()
    assert done.predictor("sft", "sft").native().generation_config.temperature == 0.6


def test_the_chunked_loss_widens_a_frozen_vocabulary_in_blocks(monkeypatch):
    monkeypatch.setattr(losses, "_BLOCK_WORDS", 100)
    name, results = families.build("llama", "model", torch.bfloat16), []
    for model in (narrow(name).requires_grad_(False), load_actor(name, False)):
        inputs = {"inputs_embeds": torch.linspace(-1, 1, 640).view(1, 20, 32).requires_grad_()}
        scorer = losses.TokenScorer(model)
        both = (scorer.summed_loss(model, inputs, IDS), scorer.log_probabilities(model, inputs, IDS)[0].sum())
        results.append([(loss, torch.autograd.grad(loss, inputs["inputs_embeds"])) for loss in both])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
