"""The two stages. Data is read and described before the slow imports, so that the panel fills at once."""

from nbtrain.data.findings import Findings
from nbtrain.engines.base import Metrics
from nbtrain.engines.caption.data.splits import captions_by_image, prepare
from nbtrain.engines.caption.options import CaptionOptions
from nbtrain.engines.caption.spec import PRETRAINED
from nbtrain.training.context import Context
from nbtrain.training.results import as_tested


def train(options: CaptionOptions, context: Context) -> Metrics:
    """`options` must have been through the engine's `check`."""
    context.report.progress("Reading the captions")
    findings = Findings()
    split = prepare(options, findings)
    context.report.findings(findings)
    context.report.progress("Loading the model")
    from nbtrain.engines.caption.train import pretrained, stage

    return (pretrained if options.decoder == PRETRAINED else stage).run(options, split, context)


def test(options: CaptionOptions, context: Context) -> Metrics:
    context.report.progress("Scoring the test images")
    from nbtrain.engines.caption.predict import CaptionPredictor

    assert options.test
    findings = Findings()
    predictor = CaptionPredictor(
        str(context.stage_folder("train") / "models" / "model"),
        context.device,
        {"trust_remote_code": options.trust_remote_code or options.decoder != PRETRAINED},
    )
    evaluation = predictor.evaluate_rows(
        captions_by_image(options.test, options.test_images, findings), options.test.name, findings, context.cache
    )
    findings.tables.clear()
    context.report.findings(findings)
    predictor.metric = options.metric
    headline = "exact_match" if options.best_by == "exact_match" else "cider"
    return as_tested(
        predictor.metrics_of(evaluation), headline, context.report, "row" if options.prompt_column else "image"
    )
