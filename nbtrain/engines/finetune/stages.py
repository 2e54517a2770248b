"""The stages. Data is read and described before the slow imports, so that the panel fills at once."""

from nbtrain.data.findings import Findings
from nbtrain.engines.base import Metrics
from nbtrain.engines.finetune.attributes import FOLD_RESULT
from nbtrain.engines.finetune.data.rows import prepare, read_data
from nbtrain.engines.finetune.options import CORPUS_TASKS, FinetuneOptions
from nbtrain.training.context import Context
from nbtrain.training.results import as_tested


def train(options: FinetuneOptions, context: Context) -> Metrics:
    """`options` must have been through the engine's `check`."""
    if (context.folder / FOLD_RESULT).exists():
        return {}
    context.report.progress("Reading the data")
    split = None
    if options.task not in CORPUS_TASKS:
        findings = Findings()
        split = prepare(options, read_data(options), findings)
        context.report.findings(findings)
    context.report.progress("Loading the model")
    from nbtrain.engines.finetune.train.stage import run

    return run(options, split, context)


def test(options: FinetuneOptions, context: Context) -> Metrics:
    context.report.progress("Scoring the test data")
    from nbtrain.engines.finetune.predict import FinetunePredictor

    assert options.test
    model = context.stage_folder("train") / "models" / "model"
    predictor = FinetunePredictor(
        str(model), context.device, options.read_hints, trust_remote_code=options.trust_remote_code
    )
    predictor.metric = options.metric
    return as_tested(predictor.evaluate(options.test), predictor.headline, context.report)
