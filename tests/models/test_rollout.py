"""The rollout against plain passes and transformers' generate, on every family."""

import families
import numpy as np
import pytest
import torch
import transformers
from recorder import Recorder

from nbtrain import InputError
from nbtrain.models import generation
from nbtrain.models.generation import Decoding, Generator
from nbtrain.models.rollout.decoder import Cache
from nbtrain.models.rollout.rollout import Rollout
from nbtrain.models.rollout.sampling import Sampler, Sampling

# A shared opening, repeats, and lengths on both sides of the families' window of 12.
PROMPTS = [[7, 8, 9, *rest] for rest in ([20], range(30, 44), [20], [50, 51, 52], range(30, 44), [20])]
SEEDS = [[row] for row in range(len(PROMPTS))]
ENDS = list(range(100, 160))
OTHERS = {"gpt2": {}, "gpt_neox": {"intermediate_size": 16}, "bloom": {}, "mamba": {}}
FALLING_BACK = {"qwen3_5_text", "bloom", "mamba"}


def model_of(family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 608, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = (
        transformers.AutoConfig.for_model(family, **sizes, **OTHERS[family], initializer_range=0.3)
        if family in OTHERS
        else families.config(family)
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def assert_as_a_plain_pass(model, replies, sampling):
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        logits = model(torch.tensor([prompt + reply.tokens])).logits[0, len(prompt) - 1 : -1]
        log_p = (logits / sampling.temperature).log_softmax(-1)
        assert reply.log_p == pytest.approx(log_p[range(len(logits)), reply.tokens].tolist(), abs=1e-4)
        assert reply.entropy == pytest.approx(float(-(log_p.exp() * log_p).sum()), abs=1e-3)
        assert sampling.do_sample or reply.tokens == logits.argmax(-1).tolist()
        assert not set(reply.tokens[:-1]) & set(ENDS)
        assert reply.ended == (reply.tokens[-1] in ENDS)
        assert reply.ended or len(reply.tokens) == sampling.max_new_tokens


@pytest.mark.parametrize("family", [*families.CAUSAL, *OTHERS])
def test_replies_and_their_probabilities_are_those_of_a_plain_pass(family):
    model = model_of(family)
    rollout = Rollout(model)
    assert bool(rollout.refusal) == (family in FALLING_BACK), rollout.refusal
    for sampling in (Sampling(14, ENDS, do_sample=False), Sampling(14, ENDS, temperature=0.7)):
        replies = rollout.sample(PROMPTS, sampling, SEEDS)
        assert_as_a_plain_pass(model, replies, sampling)
    assert len({len(reply.tokens) for reply in replies}) > 1
    assert rollout.sample(PROMPTS[3:4], sampling, SEEDS[3:4])[0].tokens == replies[3].tokens


def test_each_prompt_is_read_once_and_finished_rows_leave(monkeypatch):
    rollout, shapes, usual = Rollout(model_of("llama")), [], Cache.forward
    assert not rollout.refusal
    monkeypatch.setattr(
        Cache, "forward", lambda cache, ids, *rest: shapes.append(ids.shape) or usual(cache, ids, *rest)
    )
    lengths = [len(reply.tokens) for reply in rollout.sample(PROMPTS, Sampling(14, ENDS), SEEDS)]
    assert shapes[:2] == [(1, 3), (3, 14)]
    assert [rows for rows, _ in shapes[2:]] == [
        sum(length > done for length in lengths) for done in range(1, max(lengths))
    ]


def test_tokens_are_drawn_by_their_probabilities():
    p, rows = torch.tensor([0, 0.5, 0.3, 0, 0.15, 0.05, 0]), range(4000)
    for settings, expected in [({}, p), ({"top_k": 2}, p * (p > 0.2) / 0.8)]:
        sampler = Sampler([[0]] * len(rows), Sampling(1, (), **settings), [[row] for row in rows])
        shares = np.bincount(sampler.extend(rows, p.log().expand(len(rows), -1)), minlength=len(p)) / len(rows)
        assert shares == pytest.approx(expected.numpy(), abs=0.025)
        assert not shares[expected == 0].any()


def test_a_captured_step_serves_new_prompts_and_new_weights():
    """The recorder's replay runs no model code, so whatever the step kept from its capture would show."""
    model, sampling = model_of("gemma3_text"), Sampling(14, ENDS)
    rollout, before = Rollout(model, Recorder()), Recorder.replays
    rollout.sample([[5] * 20] * 8, sampling, [[row] for row in range(8)])
    addresses = [tensor.data_ptr() for tensor in rollout.captured.cache.tensors]
    for weight in model.parameters():
        weight.data.mul_(1.2)
    assert_as_a_plain_pass(model, rollout.sample(PROMPTS, sampling, SEEDS), sampling)
    assert rollout.captured.failure is None
    assert Recorder.replays > before + 10 > before + 2 * len(rollout.captured.graphs)
    assert [tensor.data_ptr() for tensor in rollout.captured.cache.tensors] == addresses


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "phi3"])
def test_a_step_reads_nothing_back_from_the_device(family):
    rollout = Rollout(model_of(family), Recorder())
    rollout.sample(PROMPTS, Sampling(2, ()), SEEDS)
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert len(rollout.recorder.operations) > 50
    assert [function for function, *_ in rollout.recorder.operations if waits & set(function.tags)] == []


def test_a_capture_that_goes_wrong_gives_way_to_the_plain_step():
    class Forgetful(Recorder):
        def record(self, work):
            return lambda: None

    rollout, sampling = Rollout(model_of("llama"), Forgetful()), Sampling(6, ENDS)
    assert_as_a_plain_pass(rollout.model, rollout.sample(PROMPTS, sampling, SEEDS), sampling)
    assert "differed" in str(rollout.captured.failure)


def test_mixed_precision_does_not_round_logits_that_share_an_offset():
    model, sampling = model_of("llama"), Sampling(1, ())
    model.lm_head.bias = torch.nn.Parameter(torch.full((608,), -100.0))
    with torch.autocast("cpu"):
        mixed = Rollout(model).sample(PROMPTS, sampling, SEEDS)
    for prompt, reply in zip(PROMPTS, mixed, strict=True):
        plain = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[reply.tokens]
        assert reply.log_p == pytest.approx(plain.tolist(), abs=0.02)


def test_a_batch_that_does_not_fit_is_halved(monkeypatch):
    rollout, sampling, usual = Rollout(model_of("llama")), Sampling(6, ENDS), Cache.forward
    whole = rollout.sample(PROMPTS, sampling, SEEDS)

    def forward(cache, *arguments):
        if cache.rows > 2:
            raise torch.OutOfMemoryError
        return usual(cache, *arguments)

    monkeypatch.setattr(Cache, "forward", forward)
    assert [reply.tokens for reply in rollout.sample(PROMPTS, sampling, SEEDS)] == [reply.tokens for reply in whole]


def test_generation_takes_the_rollout_where_it_gives_what_generate_would(llama, monkeypatch):
    model, tokenizer = model_of("llama"), transformers.AutoTokenizer.from_pretrained(llama, pad_token="<|endoftext|>")
    model.generation_config.repetition_penalty = 1.3
    generator, calls, usual = Generator(model, tokenizer), [], model.generate
    plain = [
        generator.text_after(ids, generator.new_tokens([ids], Decoding({"max_new_tokens": 20}))[0]) for ids in PROMPTS
    ]
    monkeypatch.setattr(model, "generate", lambda **given: calls.append(given) or usual(**given))
    for settings in ({}, {"do_sample": True, "top_k": 1}):
        assert generator.continuations(PROMPTS, {"max_new_tokens": 20, **settings}) == [[text] for text in plain]
    assert len(set(generator.continuations(PROMPTS[:1], {"do_sample": True, "num_return_sequences": 3})[0])) == 3
    seeded = {"do_sample": True, "seed": 1, "num_return_sequences": 3, "max_new_tokens": 12, "temperature": 0.8}
    seeded["eos_token_id"] = list(range(0, 600, 5))  # Some replies end early, and leave the rollout's batch.
    rolled_out = generator.continuations(PROMPTS[:2], seeded)
    assert not calls
    decoding = Decoding.checked(seeded)
    for prompt, texts in zip(PROMPTS, rolled_out, strict=False):
        with generation.seeded(1, model.device):
            assert [generator.text_after(prompt, row) for row in generator.new_tokens([prompt], decoding)] == texts
    calls.clear()
    for settings in ({"num_beams": 2}, {"no_repeat_ngram_size": 1}):
        generator.continuations(PROMPTS[:1], {"max_new_tokens": 2, **settings})
    assert len(calls) == 2
    with pytest.raises(InputError, match="temperature"):
        generator.continuations(PROMPTS[:1], {"do_sample": True, "temperature": 0})


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_steps_are_captured_on_a_gpu():
    from nbtrain.training.fast_paths.graphs import CudaRecorder

    model, sampling = model_of("llama"), Sampling(14, ENDS)
    rollout = Rollout(model.cuda(), CudaRecorder())
    replies = rollout.sample(PROMPTS, sampling, SEEDS)
    assert rollout.captured.graphs
    assert_as_a_plain_pass(model.cpu(), replies, sampling)
