"""--trainer-arg and the flags that stand for its keys: each has its effect, or a warning."""

import pytest
import torch
from helpers import easy, largest_difference
from torch.nn import functional

import nbtrain
from nbtrain.training import ranks
from nbtrain.training.losses import summed_cross_entropy

SETTINGS = [
    ("optim", "optimizer", "adafactor"),
    ("max_grad_norm", "max_grad_norm", 1e-9),
    ("adam_beta1", "adam_beta1", 0.1),
    ("adam_beta2", "adam_beta2", 0.1),
    ("adam_epsilon", "adam_epsilon", 0.1),
    ("neftune_noise_alpha", "neftune", 5),
    ("label_smoothing_factor", "label_smoothing", 0.5),
]


@pytest.mark.matrix("adam_beta1-adam_beta1-0.1")
@pytest.mark.parametrize(("key", "flag", "value"), SETTINGS)
def test_a_key_and_its_flag_change_the_weights_alike(key, flag, value, short_run):
    given = {"plain": {}, "key": {"trainer_arg": {key: value}}, "flag": {flag: value}}
    plain, by_key, by_flag = (short_run("classify", name, max_steps=4, **given[name]).train() for name in given)
    assert largest_difference(by_key.trained, by_flag.trained) == 0
    assert largest_difference(by_key.trained, plain.trained) > 1e-4
    assert "no effect" not in by_key.said("warning") + by_flag.said("warning")


@pytest.mark.matrix("classify-given4-tf32 has no effect")
@pytest.mark.parametrize(
    ("kind", "given", "warning"),
    [
        ("sft", {"trainer_arg": {"label_smoothing_factor": 0.1}}, "label_smoothing_factor has no effect: use --label-"),
        ("translate", {"trainer_arg": {"label_smoothing_factor": 0.1}}, "has no effect: use --label-smoothing"),
        ("dpo", {"label_smoothing": 0.1}, "--label-smoothing has no effect: it is for the sft stage"),
        ("classify", {"trainer_arg": {"length_column_name": "n"}}, "length_column_name has no effect: nothing in"),
        ("classify", {"trainer_arg": {"tf32": True}}, "tf32 has no effect"),
        ("classify", {"optimizer": "sgd", "adam_beta1": 0.5}, "--adam-beta1 has no effect: the optimiser is sgd"),
    ],
)
def test_a_setting_without_effect_gets_a_warning(kind, given, warning, short_run):
    assert warning in short_run(kind, max_steps=1, **given).train().said("warning")


def test_check_gives_that_warning_too(bert):
    report = nbtrain.finetune(easy(), model=bert, trainer_arg={"ddp_static_graph": True}, check=True)
    assert any("ddp_static_graph has no effect" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("has_bf16", "family", "chosen"), [(True, "bert", "bf16"), (False, "bert", "fp16"), (False, "t5", "fp32")]
)
def test_a_card_without_bf16_gets_fp16_unless_the_model_overflows(has_bf16, family, chosen, monkeypatch):
    import transformers

    model = torch.nn.Linear(1, 1)
    model.config = transformers.AutoConfig.for_model(family)
    monkeypatch.setattr(ranks, "has_bf16", lambda device: has_bf16)
    assert ranks.choose_precision("auto", torch.device("cuda"), model) == chosen


def test_the_chunked_loss_does_not_overflow_in_fp16():
    torch.manual_seed(0)
    hidden, labels = torch.randn(3000, 8) + 40, torch.zeros(3000, dtype=torch.long)
    weight = (torch.randn(50, 8) / 100).requires_grad_()
    (exact,) = torch.autograd.grad(functional.cross_entropy(hidden @ weight.T, labels, reduction="sum"), weight)
    with torch.autocast("cpu", torch.float16):
        (ours,) = torch.autograd.grad(summed_cross_entropy(hidden, weight, None, labels), weight)
    assert exact.abs().max() > torch.finfo(torch.float16).max
    assert (ours - exact).norm() < 0.01 * exact.norm()


def test_a_tracker_that_only_transformers_knows_gets_the_curve_and_the_end(short_run, monkeypatch):
    from transformers import TrainerCallback
    from transformers.integrations import INTEGRATION_TO_CALLBACK

    heard = []

    class Listener(TrainerCallback):
        def on_log(self, arguments, state, control, logs, **others):
            heard.append((state.global_step, logs.get("loss")))

        def on_train_end(self, *arguments, **others):
            heard.append("end")

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "listener", Listener)
    run = short_run("classify", max_steps=3, report_to="listener").train()
    assert heard.pop() == "end"
    assert {step: loss for step, loss in heard if loss} == run.curve("train_loss")
