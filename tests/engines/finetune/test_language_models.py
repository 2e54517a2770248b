import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import largest_difference, without_dropout
from in_process import InProcess, finetune

from nbtrain import InputError
from nbtrain.data import samples
from nbtrain.data.sources import to_source
from nbtrain.training import losses
from nbtrain.training.layout import IGNORED
from nbtrain.training.losses import TokenScorer
from nbtrain.training.tokens import Blocks, Tokens, cached_tokens

FABLES = samples.make("fables")
PROMPTS = ["Once a fox", "So the owl and the hare carried the key home", "Moral"]


@pytest.fixture(scope="module")
def storyteller(gpt2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("storyteller")
    (folder / "train.txt").write_text("\n\n".join(FABLES["text"][:500]))
    (folder / "held.txt").write_text("\n\n".join(FABLES["text"][500:]))
    given = {
        "data": folder / "train.txt",
        "eval": folder / "held.txt",
        "model": gpt2,
        "block_size": 64,
        "lr": 1e-2,
        "epochs": 3,
    }
    return InProcess("finetune", given | {"prompts": ["Once, a"], "eval_every": 100}, folder).train()


def test_perplexity_falls_and_agrees_with_plain_transformers(storyteller):
    assert storyteller.options.task == "lm"
    assert storyteller.metrics["perplexity"] < 0.02 * storyteller.metrics["perplexity_before"]
    model = transformers.AutoModelForCausalLM.from_pretrained(storyteller.model())
    ids = transformers.AutoTokenizer.from_pretrained(storyteller.model())(
        (storyteller.folder / "held.txt").read_text()
    )["input_ids"]
    blocks = torch.tensor(ids[: len(ids) // 64 * 64]).view(-1, 64)
    with torch.no_grad():
        assert storyteller.metrics["perplexity"] == pytest.approx(math.exp(model(blocks, labels=blocks).loss), rel=0.01)
    assert [frame["tables"][0]["rows"][0][0][0][0] for frame in storyteller.views("samples")] == ["Once, a"] * 4


@pytest.mark.parametrize(
    "decoding",
    [
        {},
        {"num_beams": 4},
        {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"do_sample": True, "top_p": 0.9, "seed": 3},
    ],
)
def test_generate_equals_transformers_alone_in_a_batch_and_streamed(storyteller, decoding):
    model = transformers.AutoModelForCausalLM.from_pretrained(storyteller.model())
    tokenizer = transformers.AutoTokenizer.from_pretrained(storyteller.model())
    decoding = decoding | {"max_new_tokens": 20}
    expected = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        torch.manual_seed(decoding.get("seed", 0))
        output = model.generate(**inputs, **{name: value for name, value in decoding.items() if name != "seed"})
        expected.append(tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    predictor = storyteller.predictor()
    assert predictor.generate(PROMPTS, **decoding) == expected
    tokens = [update["token"] for update in predictor.play(PROMPTS[:1], decoding) if update.get("sequence") == 0]
    assert "".join(token["text"] for token in tokens) == expected[0][0]
    first = tokens[0]
    mass = sum(math.exp(log_p) for _, log_p in first["top"]) + sum(
        count * math.exp(log_p) for count, log_p in first["tail"]
    )
    assert mass == pytest.approx(1, abs=0.01)


def test_bad_decoding_settings_are_explained(storyteller):
    predictor = storyteller.predictor()
    for decoding, message in [
        ({"temprature": 1}, "Did you mean temperature"),
        ({"max_new_tokens": 999}, "takes 256"),
        ({"num_return_sequences": 2}, "do not work"),
    ]:
        with pytest.raises(InputError, match=message):
            predictor.generate(["Once"], **decoding)


def test_from_scratch_forgets_the_weights(storyteller):
    given = {"model": str(storyteller.model()), "max_steps": 20, "block_size": 64}
    assert finetune(FABLES, "tuned", **given).metrics["perplexity_before"] < 20
    scratch = finetune(FABLES, "scratch", from_scratch=True, **given).metrics
    assert scratch["perplexity"] < 500 < scratch["perplexity_before"]


def test_line_by_line_learns_to_end(gpt2):
    done = finetune(
        ["the soup was lovely", "the bread was poor"] * 100, model=gpt2, line_by_line=True, lr=1e-2, epochs=4
    )
    assert done.metrics["train_rows"] == 180
    assert done.predict(["the soup"], max_new_tokens=30)["prediction"][0] == " was lovely"


@pytest.mark.wide
def test_lora_adapts_conv1d_and_leaves_the_tied_embedding(storyteller):
    done = finetune(
        samples.make("reviews")[["text"]][:600],
        model=str(storyteller.model()),
        lora=4,
        lr=1e-2,
        max_steps=40,
        block_size=64,
    )
    assert done.metrics["perplexity"] < 0.5 * done.metrics["perplexity_before"]
    before, after = (run.predictor().native() for run in (storyteller, done))
    assert torch.equal(before.lm_head.weight, after.lm_head.weight)
    assert not torch.equal(before.transformer.h[0].attn.c_attn.weight, after.transformer.h[0].attn.c_attn.weight)


@pytest.mark.wide
@pytest.mark.parametrize(("model", "task"), [("gpt2", "lm"), ("bert", "mlm")])
def test_accumulation_equals_the_large_batch(model, task, request):
    given = {
        "model": without_dropout(request.getfixturevalue(model), "still"),
        "task": task,
        "line_by_line": True,
        "max_steps": 4,
        "trainer_arg": "optim=sgd",
        "lr": 0.5,
    }
    data = samples.make("reviews")[["text"]][:100]
    whole, parts = (
        finetune(data, "whole", batch_size=30, **given),
        finetune(data, "parts", batch_size=10, grad_accum=3, **given),
    )
    assert (
        largest_difference(whole.model(), parts.model())
        < 1e-5
        < 1e-2
        < largest_difference(whole.model(), given["model"])
    )


def test_a_masked_model_learns_and_fills_masks(bert):
    data = ["the soup was lovely .", "we sat by the window ."] * 200
    done = finetune(data, model=bert, line_by_line=True, mlm_probability=0.2, lr=1e-2, epochs=5)
    assert done.metrics["perplexity"] < 2
    result = done.predict(["the soup was [MASK] .", "we <mask> by the [MASK] ."], top_k=2)
    assert result["prediction"].tolist() == ["the soup was lovely .", "we sat by the window ."]
    assert [len(fills) for fills in result["fills"][1]] == [2, 2]
    assert done.predictor().evaluate(to_source(data[:20]))["rows"] == 20
    with pytest.raises(InputError, match=r"needs \[MASK\]"):
        done.predict(["no gap"])


def test_the_wrong_kind_of_model_is_refused(bert, gpt2):
    with pytest.raises(InputError, match="Use --task mlm"):
        finetune(FABLES, model=bert, task="lm")
    with pytest.raises(InputError, match="Use --task lm"):
        finetune(FABLES, model=gpt2, task="mlm")


def capped_model(_):
    config = transformers.Gemma2Config(
        vocab_size=600,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        head_dim=8,
        final_logit_softcapping=0.1,
    )
    return transformers.Gemma2ForCausalLM(config)


@pytest.mark.parametrize(
    ("name", "load", "chunked"),
    [
        ("gpt2", transformers.AutoModelForCausalLM.from_pretrained, True),
        ("bert", transformers.AutoModelForMaskedLM.from_pretrained, True),
        ("gpt2", capped_model, True),
    ],
)
def test_the_chunked_losses_equal_the_plain_ones(name, load, chunked, request, monkeypatch):
    monkeypatch.setattr(losses, "_CHUNK_LOGITS", 1)
    model = load(request.getfixturevalue(name)).eval()
    scorer = TokenScorer(model)
    assert scorer.chunked == chunked
    ids = torch.randint(5, 100, (4, 30), generator=torch.Generator().manual_seed(0))
    labels, signs = ids.roll(1).masked_fill(ids % 3 == 0, IGNORED), (ids % 5 - 2).float()

    def value_and_gradient(loss):
        gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        return torch.cat([loss.detach()[None], *(part.flatten() for part in gradients if part is not None)])

    def plain(temperature=1.0, **how):
        return torch.nn.functional.cross_entropy(model(ids).logits.transpose(1, 2) / temperature, labels, **how)

    pairs = [
        (scorer.summed_loss(model, {"input_ids": ids}, labels, 0.1), plain(reduction="sum", label_smoothing=0.1)),
        (
            (scorer.log_probabilities(model, {"input_ids": ids}, labels, 0.7)[0] * signs).sum(),
            -(plain(0.7, reduction="none") * signs).sum(),
        ),
    ]
    for ours, theirs in pairs:
        torch.testing.assert_close(value_and_gradient(ours), value_and_gradient(theirs), atol=2e-4, rtol=1e-3)


def test_the_full_logits_are_never_built(monkeypatch):
    monkeypatch.setattr(losses, "_CHUNK_LOGITS", 16 * 20_000)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20_000, n_embd=8, n_layer=1, n_head=1))
    ids = torch.randint(20_000, (8, 64))
    scorer = TokenScorer(model)
    with torch.profiler.profile(profile_memory=True) as profile:
        scorer.summed_loss(model, {"input_ids": ids}, ids).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4 * ids.numel() * 20_000 / 10


def test_blocks_cover_the_stream_and_the_cache_is_memory_mapped():
    rows = [list(range(start, start + length)) for start, length in [(0, 3), (3, 0), (3, 11), (14, 4)]]
    tokens = cached_tokens(Path("cache"), "key", lambda: [{"input_ids": rows[:2]}, {"input_ids": rows[2:]}])
    assert isinstance(tokens.per_token["input_ids"].base, np.memmap)
    for source in (tokens, Tokens.of({"input_ids": rows})):
        blocks = Blocks(source, 7, [-1], [-2])
        assert [blocks.row(n).tolist() for n in range(len(blocks.lengths))] == [
            [-1, *range(n, min(n + 5, 18)), -2] for n in (0, 5, 10, 15)
        ]
        assert blocks.lengths.tolist() == [7, 7, 7, 5]
