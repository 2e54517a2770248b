from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from inputs import PHRASES

import nbtrain
from nbtrain.engines.nmt_compress.vectors.readers import write_rows


@pytest.mark.wide
def test_a_plain_matrix_as_a_run():
    random = np.random.default_rng(0)
    matrix = (random.normal(size=(40, 24))[np.arange(800) % 40] + 0.1 * random.normal(size=(800, 24))).astype(
        np.float32
    )
    write_rows(Path("glove.txt"), [f"w{row}" for row in range(800)], matrix)
    run = nbtrain.nmt_compress(embeddings="glove.txt", compress="codes:8x8")
    assert run.variants.ratio["codes:8x8"] > 7 and run.variants.reconstruction_error["codes:8x8"] < 0.1
    model = nbtrain.open_model(run.export("out", variant="codes:8x8"))
    assert {int(word[1:]) % 40 for word in model.predict(["w3"])["prediction"][0]} == {3}
    assert "%nmt_compress --embeddings glove.txt" in Path("out/README.md").read_text()
    assert np.isnan(model.embed(["w3", "nothing"])).all(axis=1).tolist() == [False, True]


@pytest.mark.wide
def test_two_ranks_and_adding_a_variant():
    for side in ("en", "de"):
        Path(f"corpus.{side}").write_text("\n".join(PHRASES[side][:300]))
    given = {"src": "en", "eval": 0.02, "max_steps": 6, "eval_every": 6, "num_beams": 1, "vocab_size": 80}
    first = nbtrain.nmt_compress("corpus", **given, compress="codes:4x4+prune:0.5", procs=2).wait()
    second = nbtrain.nmt_compress("corpus", **given, compress="int8,codes:4x4+prune:0.5", max_bleu_drop=100, procs=2)
    assert second.variants.index.tolist() == ["base", "int8", "codes:4x4+prune:0.5"]
    assert sorted(path.name for path in second.path.glob("logs/*rank0*")) == ["2-int8-rank0.log", "4-compare-rank0.log"]
    pd.testing.assert_frame_equal(second.history, first.history)
    assert second.metrics["smallest"] == "int8"
    assert second.predict(PHRASES[7:9], variant="smallest").index.tolist() == [7, 8]
