"""%nmt_compress on Multi30k: what each variant costs, and speed beside transformers' own ways."""

import os
import statistics
import time
from pathlib import Path
from typing import Any

import pandas as pd
from common import DATA, TURNS, main, report, report_ratio, report_text
from side_by_side import ON_GPU, RACING, Turn, on_defaults_and_tuned, our_turn, peer_turn, race, report_share_of_peak

import nbtrain
from nbtrain.kernels_support.store.event_log import read_events

MULTI30K = DATA / "nmt/multi30k"


def _run(**options: Any) -> Any:
    files = {"eval": MULTI30K / "val", "test": MULTI30K / "test_2016_flickr"}
    return nbtrain.nmt_compress(MULTI30K / "train", src="en", tgt="de", **files, **options)


def variants() -> None:
    run = _run()
    table = run.variants
    _report_variants(table)
    _report_base(run, least=34)
    loss, pieces, width = table.bleu["base"] - table.bleu, run.options["vocab_size"], 128
    for books in (32, 64):
        name = f"codes:{books}x16"
        report(f"{name}: BLEU lost", loss[name], most=1)
        formula = pieces * books * 4 // 8 + 4 * books * 16 * width
        report(f"{name}: bytes off the formula", abs(int(table.embedding_bytes[name]) - formula), most=0)
    report("the largest ratio for a loss of 1.5 or less", table.ratio[loss <= 1.5].max(), least=8)


def _report_base(run: Any, least: float) -> None:
    times = [event["time"] for event in read_events(run.path / "events.jsonl") if event["stage"] == "base"]
    report(f"base: minutes, in {run.options['precision']}", (times[-1] - times[0]) / 60, most=30)
    report("base: BLEU", run.variants.bleu["base"], least=least)


def _report_variants(table: pd.DataFrame) -> None:
    for name, row in table.iterrows():
        speed = f"{row.speedup:.1f} times the speed in CTranslate2, with BLEU {row.ctranslate2_bleu:.1f} there"
        report_text(f"`{name}`", f"{row.bytes:,.0f} bytes, BLEU {row.bleu:.1f}; {speed}")


def smaller_and_faster() -> None:
    """The base gets 30 minutes. Each variant is scored on the test pairs once, and was chosen before that."""
    run = _run(max_time="30m", compress=["distill:1+int8", "distill:1+codes:32x16+prune:0.75+int4"])
    table = run.variants
    _report_variants(table)
    _report_base(run, least=38)
    smallest, fastest = table.ratio.idxmax(), "distill:1+int8"
    report("the smallest variant's ratio", table.ratio[smallest], least=20)
    report("its loss of BLEU", table.bleu["base"] - table.bleu[smallest], most=1.5)
    report(f"speed of `{fastest}` over the base's in CTranslate2", table.speedup[fastest], least=2)
    report("its loss of BLEU there", table.ctranslate2_bleu["base"] - table.ctranslate2_bleu[fastest], most=1)


def ctranslate2() -> None:
    """Both sides take text to text in batches of 32 sorted by length, with four beams, and take turns."""
    import ctranslate2
    import sacrebleu
    import torch
    import transformers

    run, scratch = _run(), Path(os.environ["NBTRAIN_DIR"])
    sources, references = ((MULTI30K / f"test_2016_flickr.{side}").read_text().splitlines() for side in ("en", "de"))
    references = [text for _, text in sorted(zip(sources, references, strict=True), key=lambda pair: len(pair[0]))]
    sources.sort(key=len)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(run.export(scratch / ".plain"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(scratch / ".plain")
    folder = run.export(scratch / ".ct2", format="ctranslate2")
    # Matrices this small gain nothing from threads, so each core takes batches of its own.
    translator = ctranslate2.Translator(str(folder), inter_threads=torch.get_num_threads(), intra_threads=1)

    def generate() -> list[str]:
        texts = []
        for start in range(0, len(sources), 32):
            inputs = tokenizer(sources[start : start + 32], return_tensors="pt", padding=True)
            ids = model.generate(**inputs, max_length=2 * inputs["input_ids"].shape[1] + 10)
            texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return texts

    def translate() -> list[str]:
        pieces = [[*tokenizer.tokenize(text), "</s>"] for text in sources]
        results = translator.translate_batch(pieces, beam_size=4, max_batch_size=32)
        return [tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]

    seconds: dict[Any, list[float]] = {generate: [], translate: []}
    bleu = {}
    for side in (generate, translate) * TURNS:
        began = time.perf_counter()
        texts = side()
        seconds[side].append(time.perf_counter() - began)
        bleu[side] = sacrebleu.corpus_bleu(texts, [references]).score
    report("sentences per second", len(sources) / statistics.median(seconds[translate]))
    report_ratio("ratio to generate", seconds[generate], seconds[translate], least=3)
    report("BLEU from generate's", abs(bleu[translate] - bleu[generate]), most=0.5)


def codes() -> None:
    """The base model's embedding as 32x16 codes, by our method and by the paper's."""
    import torch
    from peers.gumbel_codes import gumbel_table

    from nbtrain.engines.nmt_compress.compress.codes import learn_codes, relative_error

    table = _run().load().get_input_embeddings().weight.detach()
    torch.manual_seed(0)
    theirs = relative_error(table, gumbel_table(table, 32, 16))
    report("reconstruction error with Gumbel-softmax", theirs)
    report("ours", relative_error(table, learn_codes(table, (32, 16), 0).table()), most=theirs)


def speed() -> None:
    """One pass over 12,000 pairs from the same first weights. Pairs a second are in proportion to real tokens."""
    import transformers

    files = [Path(os.environ["NBTRAIN_DIR"], f".{name}.parquet") for name in ("train", "val")]
    for name, rows, path in zip(("train", "val"), (12_000, 100), files, strict=True):
        sides = {side: (MULTI30K / f"{name}.{side}").read_text().splitlines()[:rows] for side in ("en", "de")}
        pd.DataFrame(sides).to_parquet(path)
    runs = []

    def ours(seed: int) -> Turn:
        runs.append(nbtrain.nmt_compress(files[0], eval=files[1], epochs=1, compress="none", seed=seed, **RACING))
        return our_turn(runs[-1], "loss")

    def theirs(seed: int, setup: str) -> Turn:
        run = runs[-1]
        pairs_a_step = round(run.metrics["train_rows"] / run.history["step"].max())
        given = (run.path / "stages/base/start", *files, run.options["precision"], run.options["lr"], pairs_a_step)
        return peer_turn("plain_trainer.py", seed, "translate", setup, *given)

    rate = race(ours, on_defaults_and_tuned("Seq2SeqTrainer", theirs, 3 if ON_GPU else 1.5), "loss")
    tokenizer = transformers.AutoTokenizer.from_pretrained(runs[-1].path / "stages/base/start")
    source, target = (
        statistics.mean(map(len, tokenizer(side.tolist())["input_ids"]))
        for _, side in pd.read_parquet(files[0]).items()
    )
    weights = source * 3 * 14 * 128**2 + target * (3 * 14 * 128**2 + 128 * len(tokenizer))
    report("source and target tokens a second", rate * (source + target))
    report_share_of_peak(rate * 6 * weights, runs[-1].options["precision"])


if __name__ == "__main__":
    main(variants, smaller_and_faster, ctranslate2, codes, speed)
