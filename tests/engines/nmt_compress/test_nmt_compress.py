import json
import os
import subprocess
import sys
from pathlib import Path

import ctranslate2
import numpy as np
import pytest
import sacrebleu
import sentencepiece
import torch
import transformers
from helpers import largest_difference, weights
from in_process import InProcess
from inputs import PHRASES
from safetensors.torch import load_file

import nbtrain
from nbtrain.data import snapshots
from nbtrain.engines.nmt_compress.compress import codes, storage
from nbtrain.engines.nmt_compress.ctranslate2 import convert
from nbtrain.engines.nmt_compress.options import SIZES, ModelSize
from nbtrain.engines.nmt_compress.train.objective import Learner
from nbtrain.engines.nmt_compress.translator import Translator
from nbtrain.engines.nmt_compress.vectors.readers import read_vectors
from nbtrain.models.seq2seq import pair_batch
from nbtrain.training.context import Stopped

ALL = "codes:16x16+prune:0.6+int8"
QUICK = {"data": PHRASES[:300], "eval": PHRASES[300:310], "max_steps": 12, "num_beams": 1, "compress": "none"}


@pytest.fixture(scope="module", autouse=True)
def smaller_than_tiny():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SIZES, "tiny", ModelSize(1, 48, 4, 192, 250, 3e-2))
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    given = {"data": PHRASES[:2800], "eval": PHRASES[2800:2900], "test": PHRASES[2900:], "max_steps": 500, "dropout": 0}
    given |= {
        "batch_tokens": 400,
        "lr": 3e-3,
        "eval_every": 125,
        "compress": f"codes:16x16,prune:0.6,int8,{ALL}",
        "num_beams": 2,
    }
    return InProcess("nmt_compress", given, tmp_path_factory.mktemp("nmt")).train()


def variants(run):
    return run.engine.attributes["variants"]([Path(run.folder) / "compare"])


def model_of(run, name):
    return run.predictor(name.replace(":", "-"), name.replace(":", "-"))


def test_the_base_learns_and_its_score_can_be_recomputed(trained):
    rows = snapshots.load(trained.folder / "base/predictions.parquet")
    assert rows.index.tolist() == list(range(2800, 2900))
    assert trained.metrics["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(rows["prediction"].tolist(), [rows["truth"].tolist()]).score
    )
    assert min(trained.metrics["bleu"], trained.metrics["test_bleu"]) > 80 > 5 > trained.metrics["baseline_bleu"]
    assert "case:mixed" in trained.metrics["bleu_signature"] and "tok:13a" in trained.metrics["bleu_signature"]
    assert not weights(trained.model("base", "base"))["model.shared.weight"][-1].any()


def test_a_model_that_ignores_its_source_is_told_apart(trained):
    run = InProcess("nmt_compress", QUICK | {"eval": PHRASES[300:340], "max_steps": 30, "lr": 0.1}).train()
    assert "does not read its source" in run.said("verdict")
    assert "does not read its source" not in trained.said("verdict")


def test_every_figure_is_that_of_the_file(trained):
    table, test = variants(trained), trained.engine.labelled(PHRASES[2900:])
    for name, row in table.iterrows():
        model_of(trained, name).export(Path(name), format="compact")
        assert row["bytes"] == sum(path.stat().st_size for path in Path(name).glob("*.safetensors"))
        assert row["bleu"] == pytest.approx(trained.engine.predictor(name, "cpu", {}).evaluate(test)["bleu"])
        assert row["bleu_low"] <= row["bleu"] <= row["bleu_high"]
    pieces = len(json.loads(Path("base/vocab.json").read_text()))
    assert table.embedding_bytes["codes:16x16"] == pieces * 16 * 4 // 8 + 4 * 16 * 16 * 48
    assert table.ratio[ALL] > table.ratio["int8"] > 2.5 and table.ratio["prune:0.6"] > 1.7
    assert table.sparsity["prune:0.6"] == pytest.approx(0.6, abs=0.001)
    assert table.bleu["prune:0.6"] > max(table.bleu_before_recovery["prune:0.6"] + 5, 70)
    within = table[table.eval_bleu >= table.eval_bleu["base"] - 1]
    assert trained.metrics["smallest"] == within["bytes"].idxmin()


def test_sparsity_follows_the_cubic_schedule(trained):
    sparsity = trained.curve("sparsity", "prune-0.6")
    for step in (10, 30, 70, 150):
        assert sparsity[step] == pytest.approx(0.6 * (1 - (1 - min(step / 75, 1)) ** 3), abs=0.002)


def test_a_coded_model_holds_no_table_and_equals_its_dense_export(trained, monkeypatch):
    predictor = model_of(trained, ALL)
    predictor.export(Path("dense"), format="transformers")
    dense, coded = transformers.AutoModelForSeq2SeqLM.from_pretrained("dense"), predictor.native()
    assert (dense.config.vocab_size, 48) not in [tuple(weight.shape) for weight in coded.state_dict().values()]
    monkeypatch.setattr(codes.CodedEmbedding, "weight", property(lambda self: pytest.fail("built the table")))
    batch = transformers.AutoTokenizer.from_pretrained("dense")(
        PHRASES["en"][:4].tolist(), text_target=PHRASES["de"][:4].tolist(), padding=True, return_tensors="pt"
    )
    assert torch.allclose(coded(**batch).logits, dense(**batch).logits, atol=1e-3)
    assert predictor.predict(trained.engine.inputs(["The dog sees the cat.", " "]))["prediction"].map(
        bool
    ).tolist() == [True, False]


@pytest.mark.parametrize("name", ["base", ALL])
def test_ctranslate2_translates_the_same(trained, name):
    predictor, texts = model_of(trained, name), PHRASES["en"][2900:2930].tolist()
    predictor.export(Path("ct2"), format="ctranslate2", quantization="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained("ct2/tokenizer")
    results = ctranslate2.Translator("ct2").translate_batch(
        [[*tokenizer.tokenize(text), "</s>"] for text in texts], beam_size=1
    )
    ours = predictor.predict(trained.engine.inputs(texts), num_beams=1)["prediction"].tolist()
    assert [tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results] == ours


_INT8_AGAINST_FLOAT_SUMS = """
import json, sys, ctranslate2, numpy as np
pairs = json.load(sys.stdin)
for folder in sys.argv[1:]:
    int8, floats = (
        np.concatenate([one.log_probs for one in ctranslate2.Translator(folder, compute_type=kind).score_batch(*pairs)])
        for kind in ("int8", "float32")
    )
    print(np.abs(int8 - floats).mean())
"""


def test_int8_sums_do_not_overflow_on_a_processor_without_vnni(trained):
    translator, rows = Translator.load(str(trained.model("base", "base"))), PHRASES[2900:2930]
    for layer in translator.model.modules():
        if isinstance(layer, torch.nn.Linear):  # The worst case: every weight is its row's largest.
            layer.weight.data = layer.weight.sign() * layer.weight.abs().mean()
    kinds = ["int8", "int8_float32", "int8_float16", "int8_bfloat16"]
    for kind in kinds:
        convert(translator, Path(kind), kind)
    pairs = [[translator.tokenizer.tokenize(text) for text in rows[side]] for side in ("en", "de")]
    gaps = subprocess.check_output(
        [sys.executable, "-c", _INT8_AGAINST_FLOAT_SUMS, *kinds],
        input=json.dumps(pairs),
        text=True,
        env=os.environ | {"CT2_USE_MKL": "0", "ONEDNN_MAX_CPU_ISA": "AVX2"},
    )
    assert [float(gap) < 0.1 for gap in gaps.split()] == [True] * 4


def test_ctranslate2_takes_texts_as_long_as_the_run_does(trained):
    model_of(trained, "base").export(Path("ct2"), format="ctranslate2")
    converted, word = trained.engine.predictor("ct2", "cpu", {}), PHRASES["en"][0].split()[0]
    longest = " ".join([word] * (500 // len(converted._converted.tokenizer.tokenize(word))))
    assert converted.predict(trained.engine.inputs([longest]), min_new_tokens=511)["prediction"][0]
    with pytest.raises(nbtrain.InputError, match=r"row 1: .* the model takes 512"):
        converted.predict(trained.engine.inputs([word, f"{longest} {longest}"]))


def test_views_and_vector_exports(trained):
    assert (
        "Share most codes"
        in json.loads(
            (
                trained.folder
                / "codes-16x16/views"
                / next(e["points"] for e in trained.events if e["kind"] == "embeddings" and e["stage"] == "codes-16x16")
            ).read_text()
        )["related"]
    )
    example = trained.views("attention")[-1]["examples"][0]
    assert example["shape"] == [1, 4, len(example["queries"]), len(example["keys"])]
    model_of(trained, "codes:16x16").export(Path("out"), format="word2vec")
    table, chosen, books = (
        read_vectors(Path(f"out/{name}.txt"), None).matrix for name in ("embeddings", "codes", "codebook")
    )
    assert np.allclose(books[chosen.astype(int) + 16 * np.arange(16)].sum(1)[:-1], table[:-1], atol=1e-5)


def test_bad_inputs_to_predict(trained):
    predictor = model_of(trained, "base")
    with pytest.raises(nbtrain.InputError, match=r"row 1: .* Split it into sentences"):
        predictor.predict(trained.engine.inputs(["A dog.", "the dog " * 600]))
    with pytest.raises(nbtrain.InputError, match="mean num_beams"):
        predictor.predict(trained.engine.inputs(["A dog."]), num_beam=2)
    Path("in.txt").write_text("The dog, the cat.\n\nThe owl, the fox.\n")
    assert predictor.predict(trained.engine.inputs("in.txt"))["prediction"].map(bool).tolist() == [True, False, True]
    assert predictor._translator.encode(["a </s> <pad>"])[0].count(0) == 1


@pytest.mark.wide
@pytest.mark.parametrize("stage", ["base", "codes-4x4+prune-0.5"])
def test_resuming_changes_nothing(stage):
    given = QUICK | {
        "max_steps": 24,
        "eval_every": 5,
        "compress": "codes:4x4+prune:0.5",
        "recovery_steps": 24,
        "best_by": "loss",
    }
    broken = InProcess("nmt_compress", given, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=13, stop_in=stage)
    whole = InProcess("nmt_compress", given, "whole").train()
    assert largest_difference(broken.train().model(stage, stage), whole.model(stage, stage)) == 0


@pytest.mark.wide
@pytest.mark.parametrize("tied", [True, False])
def test_t5_is_compressed_without_training(tied, gpt2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2, pad_token="<|endoftext|>")
    tasks = {"translation_en_to_de": {"prefix": "to German: "}}
    config = transformers.T5Config(
        vocab_size=600,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
        task_specific_params=tasks,
        tie_word_embeddings=tied,
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    if not tied:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(600, 16))
    model.save_pretrained("t5")
    tokenizer.save_pretrained("t5")
    batch = pair_batch(config, [[5, 6, 7]], [[8, 9]])
    theirs = model(input_ids=batch["input_ids"], labels=batch["labels"]).loss
    assert Learner(model)(batch).item() == pytest.approx(2 * theirs.item(), rel=1e-5)

    given = QUICK | {"model": "t5", "max_steps": None, "compress": "codes:8x4+int8", "recovery_steps": 2}
    run = InProcess("nmt_compress", given).train()
    assert largest_difference(run.model("base", "base"), "t5") == 0
    assert Translator.load(str(run.model("base", "base"))).spec.prefix == "to German: "
    stored = load_file(run.model("codes-8x4+int8", "codes-8x4+int8") / storage.COMPACT)
    assert sum(name.endswith(".packed") for name in stored) == (1 if tied else 2)
    with pytest.raises(nbtrain.InputError, match="--prefix"):
        InProcess("nmt_compress", given | {"src": "de", "tgt": "en"}, "other").train()


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["unigram", "char", "word", "supplied"])
def test_kinds_of_pieces(kind):
    given = {"spm_type": kind, "vocab_size": 30_000}
    if kind == "supplied":
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*PHRASES["en"], *PHRASES["de"]]), model_prefix="own", vocab_size=60, minloglevel=2
        )
        given = {"spm": "own.model"}
    run = InProcess("nmt_compress", QUICK | given).train()
    translator, text = Translator.load(str(run.model("base", "base"))), PHRASES["de"][0]
    assert translator.decode(translator.encode([text], target=True)[0]) == text
    assert f"{len(translator.tokenizer)} pieces" in run.said("note") and len(translator.tokenizer) < 500


@pytest.mark.wide
@pytest.mark.real_data
@pytest.mark.parametrize(("src", "tgt", "tokenizer"), [("en", "zh", "zh"), ("zh", "en", "13a")])
def test_chinese_from_tatoeba_and_iwslt(public_data, src, tgt, tokenizer):
    given = {
        "data": public_data / "nmt/tatoeba_cmn_eng/cmn.txt",
        "limit": 1000,
        "eval": 0.02,
        "max_steps": 40,
        "src": src,
        "tgt": tgt,
    }
    run = InProcess("nmt_compress", QUICK | given | {"eval_every": 40}).train()
    assert f"tok:{tokenizer}" in run.metrics["bleu_signature"]
    assert run.curve("loss")[40] < run.curve("loss")[0] - 1
    talks = {
        "data": public_data / "nmt/iwslt17_en_zh/IWSLT17.TED.dev2010.en-zh",
        "limit": 200,
        "max_steps": 2,
        "compress": "int8",
    }
    run = InProcess("nmt_compress", QUICK | given | talks, "talks").train()
    translator, [text] = (
        Translator.load(str(run.model("base", "base"))),
        snapshots.load(Path("talks/base/train_rows.parquet"))[tgt][:1],
    )
    assert translator.decode(translator.encode([text], target=True)[0]) == text


@pytest.mark.parametrize(("count", "size"), [(32, 16), (5, 8), (3, 2), (7, 128), (4, 256)])
def test_codes_survive_packing(count, size):
    chosen = torch.randint(size, (50, count))
    packed = codes.pack_codes(chosen, size)
    assert packed.shape[1] == -(-count * (size.bit_length() - 1) // 8)
    assert torch.equal(codes.unpack_codes(packed, count, size).long(), chosen)


@pytest.mark.parametrize("fitted_rows", [2000, 800])
def test_learning_finds_planted_codes(monkeypatch, fitted_rows):
    monkeypatch.setattr(codes, "_FITTED_ROWS", fitted_rows)
    torch.manual_seed(0)
    table = codes.summed(torch.randint(4, (2000, 3)), torch.randn(3, 4, 24))
    assert codes.relative_error(table, codes.learn_codes(table, (6, 4), 0).table()) < 0.1
