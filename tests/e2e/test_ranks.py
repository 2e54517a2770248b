"""Two real processes, with and without DeepSpeed."""

import psutil
import pytest
import transformers
from helpers import easy, largest_difference, last_step, processes_of, state_of, until, without_dropout
from in_process import finetune

import nbtrain
from nbtrain.data import samples


def test_two_ranks_with_uneven_data_equal_one_with_the_whole_batch(bert):
    """65 rows in steps of 16 leave one rank with nothing, and 601 evaluation rows make an odd number of batches."""
    given = {
        "eval": easy(rows=601),
        "model": without_dropout(bert, "still"),
        "epochs": 2,
        "trainer_arg": "optim=sgd",
        "lr": 0.3,
        "eval_every": 99,
    }
    run = nbtrain.finetune(easy(rows=65), procs=2, batch_size=8, **given)
    alone = finetune(easy(rows=65), batch_size=16, **given)
    assert run.predictions.index.tolist() == given["eval"].index.tolist()
    assert run.metrics["eval_rows"] == 601
    assert run.metrics["loss"] == pytest.approx(alone.metrics["loss"], abs=1e-5)
    assert largest_difference(run.path / "stages/train/models/model", alone.model()) < 1e-5


def test_ranks_stay_on_loopback_and_die_together(bert):
    run = nbtrain.finetune(easy(), model=bert, procs=2, max_steps=10**6, patience=0)
    until(lambda: last_step(run) > 0)
    listening = [
        link.laddr.ip for process in processes_of(run) for link in process.net_connections() if link.status == "LISTEN"
    ]
    assert listening and set(listening) <= {"127.0.0.1", "::1"}
    psutil.Process(state_of(run)["workers"][1]).kill()
    until(lambda: run.status == "failed" and not processes_of(run), 5)
    with pytest.raises(nbtrain.RunFailed, match="Worker 1 was killed"):
        run.wait()


@pytest.mark.wide
@pytest.mark.parametrize("zero", [2, 3])
def test_deepspeed_stops_resumes_and_exports_a_whole_model(gpt2, zero):
    data = samples.make("fables")
    given = {
        "model": without_dropout(gpt2, "still"),
        "block_size": 32,
        "max_steps": 80,
        "lr": 5e-3,
        "eval_every": 80,
        "eval": 0.02,
    }
    run = nbtrain.finetune(data, procs=2, deepspeed=zero, batch_size=4, **given)
    until(lambda: last_step(run) >= 5)
    assert (run.stop().status, processes_of(run)) == ("stopped", [])
    assert last_step(run) < 80
    run.resume()
    alone = finetune(data, batch_size=8, **given)
    assert run.metrics["perplexity"] == pytest.approx(alone.metrics["perplexity"], rel=0.02)
    assert run.metrics["perplexity"] < 0.2 * run.metrics["perplexity_before"]
    exported = transformers.pipeline("text-generation", str(run.export("out")))
    assert exported("Once a", do_sample=False, max_new_tokens=5, return_full_text=False)[0][
        "generated_text"
    ] == run.generate("Once a", max_new_tokens=5)
