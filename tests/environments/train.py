"""Train and predict in this process, with whatever it has installed. The argument lists the runs as JSON."""

import json
import sys
import tempfile
from pathlib import Path

from nbtrain.core.options import convert_given, declared
from nbtrain.engines.registry import get_engine
from nbtrain.training.context import Context

for name, given, example in json.loads(sys.argv[1]):
    engine, folder = get_engine(name), Path(tempfile.mkdtemp(dir=".")).absolute()
    options, _ = engine.check(engine.options(**convert_given(declared(engine.options), given)), thorough=False)
    engine.require_packages(options)
    for stage in (stages := engine.stages(options)):
        engine.run(stage, options, Context(folder / stage.name))
    last = [stage for stage in stages if stage.variants and stage.answers][-1]
    predictor = engine.predictor(str(folder / last.name / "models" / last.variants[0]), "cpu", {})
    inputs = engine.inputs(example)
    assert predictor.predict(type(inputs)(inputs.name, frame=inputs.frame[:2]))["prediction"].notna().all()
