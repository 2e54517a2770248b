"""Each format in its own runtime, through the code that its card shows."""

import json
import shutil
from pathlib import Path

import families
import pandas as pd
import pytest
import torch
import transformers
from exported import answers_alone, assert_agrees, code_in_card, predict_of_card, record_of
from helpers import easy, weights
from in_process import finished_run

import nbtrain
from nbtrain import InputError
from nbtrain.data import samples
from nbtrain.engines.nmt_compress.options import SIZES, ModelSize

PIPELINE = "transformers' pipeline"
TEXTS = ["the soup was fine", "the winter was quite quite fine", "the curry was fine " * 100]
SHORT = {"max_new_tokens": 8}
CHAT = [{"role": "user", "content": "How do I start?"}]


@pytest.mark.matrix("ner", "lm")
@pytest.mark.parametrize("kind", ["classify", "regress", "multilabel", "ner", "mlm", "lm", "qa", "embed", "seq2seq"])
def test_transformers_answers_as_the_run_does(kind, run_of):
    folder = run_of(kind).export("out", check_rows=2 if kind in ("lm", "seq2seq") else None)
    check = assert_agrees(folder, "transformers" if kind in ("qa", "embed", "seq2seq") else PIPELINE)
    assert ("overlong_same" in check) == (kind not in ("lm", "mlm")) and "metric" in check
    predict_of_card("out")


def test_a_text_longer_than_the_model_takes_and_a_narrow_dtype(run_of):
    folder = run_of("classify").export("out", dtype=torch.float16, check=False)
    assert predict_of_card(folder)(TEXTS) == ["=food", "7", "=food"]
    assert {str(array.dtype) for array in weights(folder).values()} == {"float16"}
    assert json.loads((folder / "config.json").read_text())["dtype"] == "float16"
    assert "Not checked: check=False was given." in (folder / "README.md").read_text()


def test_one_adapter_gives_the_last_stages_model_from_the_original_base(run_of):
    import peft

    run = run_of("chat")
    assert_agrees(folder := run.export("out", format="adapter", check_rows=2), "peft")
    config = json.loads((folder / "adapter_config.json").read_text())
    base = Path(config["base_model_name_or_path"])
    assert not base.is_absolute() and config["r"] == 4
    assert (base / "model.safetensors").read_bytes() == Path(run.options["model"], "model.safetensors").read_bytes()
    ids = torch.arange(5, 25)[None]
    ours, after_sft = (run.load(variant=variant)(ids).logits for variant in ("actor", "sft"))
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(folder)(ids).logits
    assert (theirs - ours).abs().max() < 1e-4 < 1e-2 < (theirs - after_sft).abs().max()
    assert [nbtrain.open_model(folder).generate(CHAT, **SHORT)] == predict_of_card(folder)([CHAT], **SHORT)


def test_an_adapter_carries_its_head(run_of):
    run, pairs = run_of("regress"), [[text, "it was so"] for text in TEXTS]
    assert_agrees(folder := run.export("out", format="adapter"), "peft")
    expected = run.predict(pairs)["prediction"].tolist()
    assert min(expected) > 50 and predict_of_card(folder)(pairs) == pytest.approx(expected, rel=1e-4)
    assert nbtrain.open_model(folder).predict(pairs)["prediction"].tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.wide
@pytest.mark.parametrize(("kind", "quantization"), [("classify", "int8"), ("regress", None), ("ner", None)])
def test_onnx_needs_only_onnxruntime_and_tokenizers(kind, quantization, run_of):
    run = run_of(kind)
    assert_agrees(folder := run.export("out", format="onnx", quantization=quantization), "onnxruntime")
    inputs = {"regress": [[text, "it was so"] for text in TEXTS], "ner": ["Anna flew to Oslo on Monday. " * 30]}
    inputs = inputs.get(kind, TEXTS)
    alone = answers_alone(folder, inputs, without=("torch", "transformers", "onnx"))
    ours, opened = (model.predict(inputs)["prediction"].tolist() for model in (run, nbtrain.open_model(folder)))
    if kind == "ner":
        places = [[(span["start"], span["end"], span["label"]) for span in spans[0]] for spans in (ours, opened, alone)]
        assert places[0] == places[1] == places[2] and places[0][-1][0] > 700
    elif kind == "regress":
        assert alone == pytest.approx(ours, rel=1e-4) and opened == pytest.approx(ours, rel=1e-4)
    else:
        assert alone == list(map(str, ours)) and opened == ours == ["=food", 7, "=food"]
        assert nbtrain.open_model(folder).evaluate(easy(("=food", 7), 30))["accuracy"] == 1
        assert b"MatMulInteger" in (folder / "model.onnx").read_bytes()
    assert str(Path(transformers.__file__).parent).encode() not in (folder / "model.onnx").read_bytes()


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["multilabel", "qa", "embed"])
def test_onnx_of_the_other_heads(kind, run_of):
    check = assert_agrees(run_of(kind).export("out", format="onnx"), "onnxruntime")
    assert "metric" in check and "overlong_same" in check
    predict_of_card("out")


@pytest.mark.matrix("embed")
@pytest.mark.parametrize("kind", ["embed", "seq2seq", "quantised"])
def test_adapters_of_a_bare_body_an_encoder_decoder_and_a_quantised_base(kind, run_of, monkeypatch):
    # As on a CPU with bf16, where bitsandbytes would repack the layers, and fail on this model's widths.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    folder = run_of(kind).export("out", format="adapter", check_rows=2 if kind == "seq2seq" else None)
    assert "metric" in assert_agrees(folder, "peft")
    assert ("load_in_4bit=True" in (folder / "README.md").read_text()) == (kind == "quantised")


def test_what_cannot_be_written_is_refused_before_anything_is(run_of, released_runs):
    for run, options, hint in (
        (run_of("classify"), {"format": "onx"}, "Did you mean onnx"),
        (run_of("classify"), {"format": "gguf"}, "cannot be exported as gguf"),
        (run_of("classify"), {"format": "adapter"}, "without --lora"),
        (run_of("classify"), {"quantization": "int8"}, "Leave quantization out"),
        (run_of("classify"), {"format": "onnx", "dtype": "bf16"}, "no dtype bfloat16"),
        (run_of("classify"), {"check": "rows.csv"}, "check_data"),
        (run_of("lm"), {"format": "gguf", "quantization": "q4_k_m"}, "llama-quantize"),
        (released_runs("dpo"), {"format": "gguf"}, r"family gpt2.*python convert_hf_to_gguf\.py"),
        (released_runs("widedeep"), {"format": "onnx"}, "savedmodel"),
    ):
        with pytest.raises(InputError, match=hint):
            run.export("out", **options)
    assert not list(Path().glob("*out*"))


@pytest.mark.wide
def test_each_model_of_a_released_rlhf_run_is_checked(released_runs):
    folder = released_runs("ppo").export("out", check_rows=2)
    for name, runtime in {
        "actor": PIPELINE,
        "actor_ema": PIPELINE,
        "critic": "transformers",
        "reward": "transformers",
    }.items():
        assert_agrees(folder / name, runtime)
        assert f"[{name}]({name}/README.md)" in (folder / "README.md").read_text()
    assert isinstance(predict_of_card(folder / "reward")([[*CHAT, {"role": "assistant", "content": "So."}]])[0], float)


def test_the_critic_of_a_run_on_plain_prompts_is_checked(gpt2):
    given = {"model": gpt2, "stages": "ppo", "episodes": 16, "batch_size": 8, "max_new_tokens": 4, "lr": 1e-2}
    prompts = [f"Once a fox saw {number}" for number in range(40)]
    run = finished_run("runs", "rlhf", prompts, reward=lambda replies: list(map(len, replies)), **given)
    assert_agrees(run.export("out", variant="critic"), "transformers")


@pytest.mark.wide
def test_a_released_captioner_and_its_matrices_are_checked(released_runs):
    assert_agrees(released_runs("caption").export("captioner"), "nbtrain")
    assert_agrees(released_runs("translate").export("compact", variant="prune:0.5+int8", check_rows=3), "nbtrain")
    for format in ("npy", "glove", "word2vec"):
        assert_agrees(released_runs("translate").export(format, format=format), "NumPy")


@pytest.mark.wide
def test_a_click_model_needs_only_tensorflow(released_runs):
    run = released_runs("widedeep")
    folder = run.export("out")
    assert assert_agrees(folder, "TensorFlow")["metric"] == "auc"
    rows = pd.read_csv(run.path.parents[2] / "clicks.csv")[:20]
    as_numbers, as_text = (json.loads(frame.to_json(orient="records")) for frame in (rows[:10], rows[10:].astype(str)))
    alone = answers_alone(folder, as_numbers + as_text, without=("numba", "sklearn"))
    assert alone == pytest.approx(run.predict(rows)["prediction"].tolist(), abs=1e-5)
    assert {"dense", "table.parquet", "dense-weights.npz"} < {path.name for path in folder.iterdir()}


@pytest.mark.wide
def test_a_translator_needs_only_ctranslate2(released_runs):
    run, sentences = released_runs("translate"), ["The dog sees the cat."]
    assert_agrees(run.export("plain", check_rows=3), "transformers")
    folder = run.export("out", format="ctranslate2", quantization="float32", check_rows=3)
    assert assert_agrees(folder, "CTranslate2")["metric"] == "bleu"
    assert answers_alone(folder, sentences, without=("torch", "transformers")) == run.generate(sentences)


@pytest.mark.wide
@pytest.mark.parametrize("tested", [False, True])
def test_a_variants_card_has_its_own_scores(tested, monkeypatch):
    monkeypatch.setitem(SIZES, "tiny", ModelSize(1, 48, 4, 192, 250, 3e-2))
    phrases = samples.make("phrases")
    given = {"src": "en", "tgt": "de", "eval": phrases[:30], "num_beams": 1, "max_steps": 400, "batch_tokens": 400}
    given |= {"compress": "prune:0.95", "recovery_steps": 1, "max_bleu_drop": 100, "lr": 3e-3, "dropout": 0}
    run = finished_run("runs", "nmt_compress", phrases[60:2800], **given | ({"test": phrases[30:60]} if tested else {}))
    table, name = run.variants, "test_bleu" if tested else "bleu"
    assert table.chrf["base"] > table.chrf["prune:0.95"] + 5
    for number, (variant, row) in enumerate(
        {"base": "base", "prune:0.95": "prune:0.95", "smallest": "prune:0.95"}.items()
    ):
        metrics = record_of(run.export(f"out{number}", variant=variant, check=False))["origin"]["metrics"]
        shown = [metrics[key] for key in ("bleu", name, f"{name}_low", f"{name}_high", name.replace("bleu", "chrf"))]
        assert shown == pytest.approx(table.loc[row, ["eval_bleu", "bleu", "bleu_low", "bleu_high", "chrf"]].tolist())


def test_an_export_can_be_converted_and_keeps_its_history(run_of):
    merged = run_of("classify").export("merged", check=False)
    narrow = nbtrain.open_model(merged).export("narrow", dtype="bfloat16")
    assert record_of(narrow)["origin"] == record_of(merged)["origin"]
    assert "no evaluation rows" in record_of(narrow)["checks"][0]["skipped"]
    shutil.rmtree(narrow)
    nbtrain.open_model(merged).export("narrow", dtype="bfloat16", check_data=easy(("=food", 7), 30))
    assert assert_agrees("narrow", PIPELINE)["rows"] == 30
    with pytest.raises(InputError, match="the export itself"):
        nbtrain.open_model(merged).export(merged)


@pytest.mark.wide
def test_a_t5_keeps_its_prefix_in_ctranslate2():
    phrases = samples.make("phrases")[:40]
    given = {"src": "en", "tgt": "de", "model": families.build("t5", "t5"), "prefix": "to German: ", "num_beams": 1}
    run = finished_run("runs", "nmt_compress", phrases, compress="none", max_steps=2, eval=0.05, **given)
    folder = run.export("out", format="ctranslate2", quantization="float32")
    assert_agrees(folder, "CTranslate2")
    assert "'to German: ' + text" in code_in_card(folder)
    assert nbtrain.open_model(folder).generate("The dog.") == predict_of_card(folder)(["The dog."])[0]
