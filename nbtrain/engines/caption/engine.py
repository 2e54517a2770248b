import dataclasses
import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from nbtrain.core import helper_process
from nbtrain.core.errors import InputError, counted, did_you_mean
from nbtrain.core.options import declared, flag_of
from nbtrain.data.columns import Table, match_column, named_as, quoted
from nbtrain.data.findings import Findings, show_kinds
from nbtrain.data.image_files import image_frame, portable
from nbtrain.data.images import as_picture, unreadable
from nbtrain.data.kinds import IMAGE, TEXT
from nbtrain.data.objects import to_frame
from nbtrain.data.parts import marking_column
from nbtrain.data.reader import read_table
from nbtrain.data.sources import DATA_SUFFIXES, ReadHints, Source, suffix_of, to_source
from nbtrain.engines.base import Engine, training_stage
from nbtrain.engines.caption.data import (
    are_short_answers,
    captions_by_image,
    choose_vocabulary,
    examples,
    prepare,
    prompted_examples,
    with_prompts,
    without_broken,
)
from nbtrain.engines.caption.export import CaptionExporter
from nbtrain.engines.caption.options import (
    METRICS,
    OF_OWN_DECODERS,
    OF_OWN_TRAINING,
    OF_PRETRAINED,
    PRETRAINED,
    VOCABULARY,
    CaptionOptions,
    is_pretrained,
)
from nbtrain.engines.caption.readers import FIRST_PROMPT, PROMPT_NAMES, Captions, is_later_turn, locate, read_captions
from nbtrain.engines.caption.words import Vocabulary
from nbtrain.engines.marked_split import with_parts_found
from nbtrain.engines.predictor import Predictor
from nbtrain.models.checks import require_head, require_timm_model, require_trainable, saved_model
from nbtrain.models.folders import read_notes
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Metrics, choose_metric
from nbtrain.training.stage import Stage
from nbtrain.training.verdict import Headline, report_test

_QUICK_CAPTIONS = 20_000
_PRETRAINED_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_HOURLY_IMAGES_OF_A_CORE, _HOURLY_IMAGES_ON_A_GPU = 500, 50_000


def _coco_results(
    call: Callable[..., Any], path: str | os.PathLike[str], data: Any = None, *, live: bool = False
) -> Path:
    """Write the captions of the evaluation images, or of `data`, as a results file that pycocotools loads."""
    results = call("coco_results", None if data is None else ENGINE.labelled(data), live=live)
    target = Path(path).expanduser().absolute()
    try:
        target.write_text(json.dumps(results))
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Give another path.") from None
    return target


class Caption(Engine):
    name = extra = "caption"
    summary = "Train a model to caption images or answer questions on them, and see where it looks for each word."
    options = CaptionOptions
    exporter = CaptionExporter
    makes_own_table = True
    requires = ("torch", "torchvision", "timm", "transformers", "accelerate")
    members: ClassVar[Mapping[str, Callable[..., Any]]] = {"write_coco_results": _coco_results}

    def check(self, options: CaptionOptions, *, thorough: bool) -> tuple[CaptionOptions, Findings]:
        """Each source becomes a table of captions with its images' names and sizes, which identifies the run."""
        chosen = _default_model(options)
        findings = Findings([f"{flag_of(name)} {value}" for name, value in chosen.items()])
        options = _for_its_model(dataclasses.replace(options, **chosen))
        changes: dict[str, Any] = {}
        sources = {"data": options.data, "eval": options.eval, "test": options.test}
        for name, role, folder in (
            ("data", "train", "images"),
            ("eval", "eval", "eval_images"),
            ("test", "test", "test_images"),
        ):
            if not isinstance(source := sources[name], Source):
                continue
            captions = read_captions(source, options.read_hints, role=role, image=options.image, text=options.text)
            if name == "data" and captions.has_splits and options.eval is None and not options.shaping_columns:
                sources["eval"] = _own_evaluation(source, options.read_hints)
            near = [
                place for known in filter(None, [changes.get("images")]) for place in (known, str(Path(known).parent))
            ]
            frame, found = locate(captions, getattr(options, folder), f"--{folder.replace('_', '-')}", role, near)
            if options.decoder == PRETRAINED:
                frame, column = with_prompts(
                    frame, captions, options, changes.get("prompt_column"), is_first=name == "data"
                )
                changes["prompt_column"] = column
            elif name == "data" and (questions := "".join(named_as(list(frame.columns), PROMPT_NAMES)[:1])):
                findings.warnings.append(
                    f"This decoder does not read {questions}, and learns the answers as captions. To answer "
                    "questions, leave out the flags of nbtrain's own decoders."
                )
            if changes.get("prompt_column") != FIRST_PROMPT and (later_turns := int(is_later_turn(frame).sum())):
                frame = frame[~is_later_turn(frame)]
                findings.warnings.append(
                    f"{source.name}: left out {counted(later_turns, 'later turn')} of its conversations, since this "
                    "model is not given their questions."
                )
            asked = ["prompt", changes["prompt_column"]] if changes.get("prompt_column") else []
            kept = [*asked[:1], "image", "caption", "bytes", "image_id", *options.shaping_columns]
            marks = None
            if name == "data" and not captions.has_splits and options.split_column != "":
                marks = options.split_column or marking_column(Source("", frame=frame), options.read_hints, kept)
            kept += filter(None, [marks])
            later = [*filter(None, [marks and match_column(frame, marks)]), *(asked[:1] if chosen else ())]
            wanted = {column.casefold() for column in filter(None, kept)}
            rows, is_first = frame[[one for one in frame.columns if one.casefold() in wanted]], ~is_later_turn(frame)
            essence = rows[is_first].drop(columns=later) if later or not is_first.all() else None
            changes |= {name: Source(source.name, frame=rows, essence=essence), folder: found}
            findings.notes += captions.notes
            if name == "data":
                show_kinds(findings, captions.table or Table(source.name, captions.frame), options.read_hints)
                read = [part for one in asked for part in (one, *one.split(","))]
                findings.add_unused(one for one in captions.unused if one.casefold() not in wanted and one not in read)
                if asked and not options.prompt_column and asked[1] != FIRST_PROMPT:
                    findings.choices.append(f"--prompt-column {quoted(asked[1])}")
                findings.choices += _choices(captions, options, found)
        metrics: tuple[str, ...] = METRICS
        if changes.get("prompt_column"):
            is_short = are_short_answers(changes["data"].frame["caption"])
            metrics = ("exact_match", *METRICS) if is_short else (*METRICS, "exact_match")
        options = dataclasses.replace(
            options, **changes, best_by=choose_metric(options.best_by, metrics, options.metric)
        )
        options = with_parts_found(options, findings)
        parts = [name for name in ("eval", "test") if getattr(getattr(options, name), "part", None)]
        folders: dict[str, Any] = {f"{name}_images": options.images for name in parts}
        options = dataclasses.replace(options, **folders)
        if thorough or len(changes["data"].frame) <= _QUICK_CAPTIONS:
            _look_closer(options, findings, thorough)
        return options, findings

    def wanted(self, options: CaptionOptions) -> dict[str, str]:
        return {"image": IMAGE, "caption": TEXT}

    def check_models(self, options: CaptionOptions, given: Collection[str]) -> None:
        if options.decoder == PRETRAINED:
            config = require_head("--model", options.model, "IMAGE_TEXT_TO_TEXT", trusted=options.trust_remote_code)
            require_trainable(str(options.model), config or {}, has_lora=bool(options.lora))
        elif (model := saved_model(options.model)) and read_notes(Path(model), self.name) is None:
            raise InputError(f"--model {options.model} is not a captioner. Give a %caption run, or its export.")
        if encoder := saved_model(options.encoder):
            if "/" in encoder:
                require_timm_model("--encoder", encoder)
            else:
                helper_process.call(f"{__name__}:require_timm_name", encoder)

    def linked_files(self, options: CaptionOptions) -> dict[str, dict[str, int]]:
        linked = {}
        for name, folder in (("data", options.images), ("eval", options.eval_images), ("test", options.test_images)):
            if isinstance(source := getattr(options, name), Source) and source.frame is not None and folder:
                sizes = dict(zip(source.frame["image"].tolist(), source.frame["bytes"].tolist(), strict=True))
                found = {image: size for image, size in sizes.items() if isinstance(image, str) and size >= 0}
                linked[name] = {os.path.join(folder, image): size for image, size in found.items()}  # noqa: PTH118
        return linked

    def settled_by_model(self, options: Mapping[str, Any]) -> tuple[str, ...]:
        return ("revision",) if self.has_base(options) else (*OF_OWN_DECODERS, "image_size")

    def has_base(self, options: Mapping[str, Any]) -> bool:
        return options.get("decoder") == PRETRAINED

    def stages(self, options: CaptionOptions) -> list[Stage]:
        module = "vlm" if options.decoder == PRETRAINED else "lstm"
        return [
            training_stage(f"nbtrain.engines.caption.train.{module}:train", read=prepare),
            *self.test_stages(options),
        ]

    def test(self, options: CaptionOptions, context: Context) -> Metrics:
        """Score the test images, which `check` has located. A decoder's class is the run's own, and so is trusted."""
        from nbtrain.engines.caption.predict import CaptionPredictor

        assert options.test
        context.report.progress("Scoring the test images")
        findings, model = Findings(), context.stage_folder("train") / "models" / "model"
        trusted = options.trust_remote_code or options.decoder != PRETRAINED
        predictor = CaptionPredictor(str(model), context.device, {"trust_remote_code": trusted})
        captioned = captions_by_image(options.test, options.test_images, findings)
        evaluation = predictor.evaluate_rows(captioned, options.test.name, findings, context.cache)
        findings.tables.clear()
        context.report.findings(findings)
        metrics = evaluation.summary(predictor.measures, predictor.headlines, options.metric)
        name = "exact_match" if options.best_by == "exact_match" else "cider"
        return report_test(
            context.report, metrics, [Headline(name, metrics["rows"], "row" if options.prompt_column else "image")]
        )

    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        from nbtrain.engines.caption.predict import CaptionPredictor

        return CaptionPredictor(model, device, settings)

    def inputs(self, value: Any) -> Source:
        """Return a table in which images are whole paths or bytes."""
        is_path, start = isinstance(value, str | os.PathLike), Path.cwd()
        if is_path and (str(value).startswith(("sample:", "hf://")) or suffix_of(Path(value)) in DATA_SUFFIXES):
            source = to_source(value)
            frame, start = read_table(source, ReadHints()).frame, source.paths[0].parent if source.paths else start
        elif is_path or (not isinstance(value, Mapping) and as_picture(value) is not None):
            frame = image_frame([value])
        elif isinstance(value, list | tuple | np.ndarray) and not any(
            isinstance(item, Mapping | list | tuple) for item in value
        ):
            frame = image_frame(value)
        else:
            frame = to_frame(value, "the input")
        return Source("the input", frame=portable(frame, start))

    def labelled(self, value: Any) -> tuple[Source, Path]:
        """Return the data with the folder that relative paths start from.

        The predictor reads it, by the run's own columns.
        """
        source = declared(CaptionOptions)["test"].convert(value)
        return source if source.frame is None else Source(
            source.name, frame=portable(source.frame, Path.cwd())
        ), Path.cwd()


def _default_model(options: CaptionOptions) -> dict[str, Any]:
    """Choose the pretrained model where it can finish in about an hour, and wherever there are questions."""
    known = declared(CaptionOptions)
    given = {name for name in known if getattr(options, name) != known[name].default}
    if given & {"model", *OF_OWN_DECODERS, *OF_OWN_TRAINING}:
        return {}
    rows = read_captions(options.data, options.read_hints, role="train", image=options.image, text=options.text).frame
    is_asked = any(match_column(rows, name) for name in (*PROMPT_NAMES, FIRST_PROMPT))
    images = min(rows["image"].map(repr).nunique(), options.limit or len(rows))
    hourly = _HOURLY_IMAGES_ON_A_GPU if options.has_gpu else _HOURLY_IMAGES_OF_A_CORE * (os.cpu_count() or 1)
    if is_asked or given & set(OF_PRETRAINED) or images <= hourly * (options.max_time or 3600) / 3600:
        return {"model": _PRETRAINED_MODEL} | ({} if options.lora else {"lora": 16})
    return {}


def _for_its_model(options: CaptionOptions) -> CaptionOptions:
    """Return the options with the defaults of its kind of model. The other kind's flags are refused."""
    is_tuned, known = is_pretrained(options.model), declared(CaptionOptions)
    for name in OF_OWN_TRAINING if is_tuned else OF_PRETRAINED:
        if getattr(options, name) != known[name].default:
            raise InputError(
                f"{flag_of(name)} is for nbtrain's own decoders, and {options.model} is pretrained. Leave it out."
                if is_tuned
                else f"{flag_of(name)} needs a pretrained model, such as --model {_PRETRAINED_MODEL}."
            )
    if is_tuned:
        return dataclasses.replace(options, decoder=PRETRAINED, max_length=options.max_length or 256)
    if options.model and options.image_size:
        raise InputError("--model already settles --image-size. Keep one.")
    smoothing = 0.1 if options.label_smoothing is None else options.label_smoothing
    return dataclasses.replace(options, max_length=options.max_length or 50, label_smoothing=smoothing)


def require_timm_name(name: str) -> None:
    import timm

    if not timm.is_model(name):
        raise InputError(f"--encoder {name} is not a timm model.{did_you_mean(name, timm.list_models())}")


def _own_evaluation(source: Source, hints: ReadHints) -> Source | None:
    try:
        read_captions(source, hints, role="eval")
    except InputError:
        return None
    return Source(f"{source.name} (val)", source.paths)


def _choices(captions: Captions, options: CaptionOptions, folder: str | None) -> list[str]:
    chosen = dict(zip(("image", "text"), captions.columns or (), strict=False))
    if folder and Path(folder) != Path.cwd():
        chosen["images"] = os.path.relpath(folder) if Path(folder).is_relative_to(Path.cwd()) else folder
    return [f"--{name} {quoted(value)}" for name, value in chosen.items() if value and not getattr(options, name)]


def _look_closer(options: CaptionOptions, findings: Findings, thorough: bool) -> None:
    split = prepare(options, findings)
    for name, captioned in (("Training", split.train), ("Evaluation", split.eval)) if thorough else ():
        without_broken(captioned, unreadable(captioned["image"].tolist()), name, findings)
    if options.decoder == PRETRAINED:
        findings.marked = prompted_examples(split.train, options.prompt)
    elif not options.model:
        choose_vocabulary(split.train, options, findings)
    else:
        saved = Path(options.model, VOCABULARY)
        findings.marked = examples(split.train, Vocabulary.load(saved) if saved.exists() else None, options)


ENGINE = Caption()
