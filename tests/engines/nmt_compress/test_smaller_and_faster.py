from pathlib import Path

import pytest
import torch
import transformers
import translators
from helpers import largest_difference, weights
from in_process import InProcess
from inputs import PHRASES

import nbtrain
from nbtrain.engines.nmt_compress.compress import storage
from nbtrain.engines.nmt_compress.export import usage_of
from nbtrain.engines.nmt_compress.options import SIZES, ModelSize
from nbtrain.engines.nmt_compress.train import variant
from nbtrain.engines.nmt_compress.translator import Translator
from nbtrain.export.usage import run_code
from nbtrain.models.folders import read_notes
from nbtrain.training.context import Stopped

GIVEN = {"data": PHRASES[:1500], "eval": PHRASES[1500:1530], "num_beams": 2, "batch_tokens": 400, "eval_every": 999}
TEXTS = PHRASES["en"][1600:1608].tolist()


@pytest.fixture(autouse=True)
def smaller_than_tiny(monkeypatch):
    monkeypatch.setitem(SIZES, "tiny", ModelSize(2, 48, 4, 96, 250, 3e-2))


def variants(run):
    return run.engine.attributes["variants"]([Path(run.folder) / "compare"])


def folder_of(run, name):
    return run.model(*[name.replace(":", "-")] * 2)


def in_export(run, name, format, **options):
    """What the card's own code makes of the texts."""
    target = Path(f"{name}-{format}")
    run.engine.predictor(str(folder_of(run, name)), "cpu", {}).export(target, format=format, **options)
    code = usage_of(target, format, read_notes(target, "nmt_compress")).code
    return run_code(code, str(target), TEXTS, [], {}, format)[0]


@pytest.mark.wide
def test_a_student_and_four_bits_recover():
    names = ["distill:1", "int4", "trim+distill:1+prune:0.5+int4"]
    run = InProcess("nmt_compress", GIVEN | {"max_steps": 600, "dropout": 0, "lr": 2e-3, "compress": names}).train()
    table = variants(run)
    assert table.bleu["base"] > 80 and (table.bleu[names] > table.bleu["base"] - 15).all()
    assert table.bleu["distill:1"] > table.bleu_before_recovery["distill:1"] + 20
    assert table.ratio[names[2]] > table.ratio["int4"] > 4 and 1.1 < table.ratio["distill:1"] < 1.5
    assert (abs(table.ctranslate2_bleu - table.bleu) < 5).all() and table.speedup["base"] == 1
    assert table.ctranslate2_bytes["distill:1"] < table.ctranslate2_bytes["base"]
    student = Translator.load(str(folder_of(run, names[2])))
    assert student.model.config.decoder_layers == 1 and student.spec.num_beams == table.num_beams[names[2]]
    assert in_export(run, names[2], "transformers") == student.translate(TEXTS)
    assert in_export(run, names[2], "ctranslate2", quantization="float32") == student.translate(TEXTS)


def test_a_student_learns_the_base_and_not_the_references():
    run = InProcess("nmt_compress", GIVEN | {"data": PHRASES[:200], "max_steps": 3, "compress": "distill:1"}).train()
    [taught] = Path("work/cache/translations").glob("*/0")
    assert len(taught.read_text()) > 200 and PHRASES["de"][0] not in taught.read_text()
    assert variants(run).index.tolist() == ["base", "distill:1"]


def test_a_base_that_never_ends_a_sentence_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(variant, "_fastest", lambda *_: lambda texts: ["und " * 300] * len(texts))
    with pytest.raises(nbtrain.InputError, match="base's translations runs past"):
        InProcess("nmt_compress", GIVEN | {"data": PHRASES[:100], "max_steps": 1, "compress": "distill:1"}).train()


@pytest.mark.parametrize("shape", [(6, 128), (5, 7)])
@pytest.mark.parametrize("sparsity", [0, 0.4])
def test_four_bits_are_stored_as_they_were_trained(shape, sparsity):
    weight = torch.randn(shape)
    weight[0] = 0
    stored = storage.pack("w", weight, sparsity=sparsity, int4=True)
    mask = storage.kept_mask(weight, sparsity)
    assert torch.equal(storage.unpack("w", stored, weight.shape), storage.rounded_to_four_bits(weight) * mask)
    assert len(stored["w"]) == -(-int(mask.sum()) // 2)
    assert (storage.rounded_to_four_bits(weight) - weight).abs().max() <= weight.abs().max() / 7.9


@pytest.mark.wide
def test_a_students_codebooks_move_at_a_share_of_the_rate():
    name, recovery = "distill-1+codes-16x4", {"recovery_steps": 10, "recovery_lr": 0.01, "best_by": "loss"}
    run = InProcess(
        "nmt_compress", GIVEN | {"data": PHRASES[:100], "max_steps": 4, "compress": name} | recovery
    ).train()
    first, last = (
        next(weight for key, weight in storage.read(folder)[0].items() if key.endswith(".books"))
        for folder in (run.model(name, name).parents[1] / "codes", run.model(name, name))
    )
    # Adam moves a weight by about the rate in a step, and the rate falls evenly, so the full rate would give 0.05.
    assert 0 < (last - first).abs().max() < 0.02


@pytest.mark.wide
def test_a_stopped_student_resumes_exactly():
    name = "distill-1+codes-16x4+prune-0.5+int4"
    given = GIVEN | {"data": PHRASES[:100], "max_steps": 4, "compress": name, "recovery_steps": 24, "best_by": "loss"}
    broken = InProcess("nmt_compress", given, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=7, stop_in=name)
    whole = InProcess("nmt_compress", given, "whole").train()
    assert largest_difference(broken.train().model(name, name), whole.model(name, name)) == 0
    base, student = (Translator.load(str(whole.model(one, one))).model.config.dropout for one in ("base", name))
    assert student == base / 2 > 0


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "marks"),
    [
        ("nllb", "eng_Latn into deu_Latn"),
        ("m2m100", "__en__ into __de__"),
        ("mbart50", "en_XX into de_DE"),
        ("mbart25", "en_XX into de_DE"),
    ],
)
def test_multilingual_models_are_tuned_trimmed_and_shipped(family, marks, tmp_path):
    model = translators.saved(getattr(translators, family), tmp_path / "model")
    given = GIVEN | {"model": model, "max_steps": 150, "lr": 6e-3, "num_beams": 1, "recovery_steps": 2}
    run = InProcess("nmt_compress", given | {"compress": "trim,trim+codes:32x16+int8", "recovery_lr": 1e-5}).train()
    table, base, cut = variants(run), *(Translator.load(str(folder_of(run, name))) for name in ("base", "trim"))
    assert marks in run.said("note") and not run.said("warning")
    assert table.bleu["base"] > run.metrics["bleu_before"] + 10 and table.bleu.min() > table.bleu["base"] - 10
    assert table.embedding_bytes["trim"] < 0.85 * table.embedding_bytes["base"]
    assert cut.translate(TEXTS) == base.translate(TEXTS)
    assert cut.decode(cut.encode(["the hare told nobody"], target=True)[0]) == "the hare told nobody"
    for name in ("base", "trim+codes:32x16+int8"):
        ours = Translator.load(str(folder_of(run, name))).translate(TEXTS)
        assert in_export(run, name, "transformers") == ours
        assert in_export(run, name, "ctranslate2", quantization="float32") == ours


@pytest.mark.wide
def test_adapters_change_only_the_layers_and_resume(tmp_path):
    model = translators.saved(translators.nllb, tmp_path / "model")
    given = GIVEN | {
        "model": model,
        "lora": 4,
        "max_steps": 20,
        "lr": 1e-2,
        "compress": "none",
        "eval": PHRASES[1500:1504],
    }
    whole, broken = InProcess("nmt_compress", given, "whole").train(), InProcess("nmt_compress", given, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=5)
    assert largest_difference(folder_of(broken.train(), "base"), folder_of(whole, "base")) == 0
    before, after = weights(model), weights(folder_of(whole, "base"))
    changed = {name.split(".")[-2] for name in before if (before[name] != after[name]).any()}
    assert changed == {"q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"}
    assert whole.curve("loss")[20] < whole.curve("loss")[0] - 0.3
    assert transformers.AutoModelForSeq2SeqLM.from_pretrained(
        folder_of(whole, "base")
    ).generation_config.forced_bos_token_id


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"compress": "distill:2"}, "fewer decoder layers"),
        ({"compress": "int8+int4"}, "in one variant"),
        (
            {"data": PHRASES[:50].set_axis(["en", "zh"], axis=1), "eval": 0.1, "src": "en", "tgt": "zh"},
            "zho_Hans, zho_Hant",
        ),
        ({"tgt_lang": "deu_latin_x", "src_lang": "klingon"}, "Say with --src-lang"),
    ],
)
def test_what_cannot_work_is_refused_before_training(given, message, tmp_path):
    with pytest.raises(nbtrain.InputError, match=message):
        InProcess(
            "nmt_compress", GIVEN | {"model": translators.saved(translators.nllb, tmp_path / "m")} | given
        ).train()
