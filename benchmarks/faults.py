"""A hundred kills, over every engine and stage. tests/support/kills.py checks the promises after each."""

import itertools
import os
import random
import sys
from collections import Counter
from pathlib import Path

from common import main, report

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests/support", "examples")]


def kills() -> None:
    import own_engine  # noqa: F401 - It registers the sixth engine.
    import tiny_models
    from kills import cases, kill_in_every_stage, start_in_a_doomed_kernel

    folders = [Path(os.environ["NBTRAIN_DIR"], f".{name}") for name in ("bert", "gpt2", "resnet")]
    for folder in folders:
        folder.mkdir(exist_ok=True)
    engines = cases(
        tiny_models.bert(folders[0]), tiny_models.gpt2(folders[1]), tiny_models.timm_model(folders[2], "test_resnet")
    )
    total: Counter[tuple[str, ...]] = Counter()
    dice = random.Random(0)
    for seed, engine in enumerate(itertools.cycle(engines)):
        options, example = engines[engine]
        _, done = kill_in_every_stage(
            engine, options | ({"procs": 2} if seed % 2 else {}), example, seed, kills_a_stage=4
        )
        total += Counter({(*kill, engine): count for kill, count in done.items()})
        for _ in range(3):  # More kernels, since a launch has many moments.
            run, moment = start_in_a_doomed_kernel(engine, options, dice)
            assert run.stop().status in ("stopped", "done")
            total["kernel", "", moment, engine] += 1
        report(f"kills in {engine}, seed {seed}", done.total())
        if sum(total[kill] for kill in total if kill[1]) >= 80 and seed >= len(engines) - 1:
            break
    for place, heading in ((0, "of the"), (2, "while"), (3, "in")):
        for name in sorted({kill[place] for kill in total}):
            report(f"{heading} {name}", sum(count for kill, count in total.items() if kill[place] == name))
    for victim, moment in sorted({(kill[0], kill[2]) for kill in total if not kill[1]}):
        report(
            f"the {victim} while {moment}", sum(total[kill] for kill in total if kill[::2] == (victim, moment)), least=1
        )
    report("stages hit", len({(kill[1], kill[3]) for kill in total if kill[1]}), least=12)
    report("kills survived", total.total(), least=100)


if __name__ == "__main__":
    main(kills)
