"""The stages of a translator's run. Data is read and described before the slow imports."""

from nbtrain.data.findings import Findings
from nbtrain.engines.base import Metrics
from nbtrain.engines.nmt_compress.data import prepare
from nbtrain.engines.nmt_compress.options import NmtOptions
from nbtrain.training.context import Context


def base(options: NmtOptions, context: Context) -> Metrics:
    context.report.progress("Reading the data")
    findings = Findings()
    split = prepare(options, findings)
    context.report.findings(findings)
    context.report.progress("Loading the model")
    from nbtrain.engines.nmt_compress.train.base import train_base

    return train_base(options, split, context)


def variant(options: NmtOptions, context: Context) -> Metrics:
    context.report.progress("Loading the model")
    from nbtrain.engines.nmt_compress.train.variant import make_variant

    return make_variant(options, context)


def compare(options: NmtOptions, context: Context) -> Metrics:
    context.report.progress("Comparing the variants")
    from nbtrain.engines.nmt_compress.train.compare import compare_variants

    return compare_variants(options, context)
