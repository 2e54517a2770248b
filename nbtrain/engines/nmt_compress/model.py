"""The model that the base stage starts from: a new Marian Transformer on new pieces, or a pretrained one."""

import dataclasses
import io
import re
import tempfile
from pathlib import Path

import pandas as pd
import sentencepiece
import torch
from transformers import MarianConfig, MarianMTModel, MarianTokenizer

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.files import write_json
from nbtrain.data.languages import has_no_spaces, language_code
from nbtrain.data.split import sample_positions
from nbtrain.engines.nmt_compress.compress.compact import decoder_layers
from nbtrain.engines.nmt_compress.data import sides
from nbtrain.engines.nmt_compress.options import SIZES, NmtOptions, require_fewer_layers
from nbtrain.engines.nmt_compress.translator import Spec, Translator

_MARK = re.compile(r"__(\w{2,3})__|([a-z]{3}_[A-Z][a-z]{3})|([a-z]{2}_[A-Z]{2})")


def set_languages(translator: Translator, options: NmtOptions) -> bool:
    """Set the languages, and return False for a model that knows one direction only."""
    model, tokenizer, spec = translator.model, translator.tokenizer, translator.spec
    if model.config.model_type not in ("m2m_100", "mbart"):
        if options.src_lang or options.tgt_lang:
            raise InputError(f"{options.model} has no language codes, so --src-lang and --tgt-lang cannot apply.")
        return False
    tokens = {*tokenizer.get_added_vocab(), *getattr(tokenizer, "lang_token_to_id", ())}
    marks = {found[found.lastindex or 0]: token for token in sorted(tokens) if (found := _MARK.fullmatch(token))}
    if not marks:
        return False
    source, target = (_code(side, options, list(marks)) for side in ("src", "tgt"))
    if not hasattr(tokenizer, "src_lang") and (marks[source], marks[target]) != (spec.src_mark, spec.tgt_mark):
        raise InputError(f"{options.model} was trimmed for {spec.src_mark} to {spec.tgt_mark}. Give the whole model.")
    if hasattr(tokenizer, "src_lang"):
        tokenizer.src_lang, tokenizer.tgt_lang = source, target
        tokenizer.init_kwargs |= {"src_lang": source, "tgt_lang": target}
    first = tokenizer.convert_tokens_to_ids(marks[target])
    # mBART-25 ends a source with its language, and starts from the target's. The others write that first.
    starts_from_it = tokenizer("a")["input_ids"][-1] != tokenizer.eos_token_id
    model.config.decoder_start_token_id = first if starts_from_it else tokenizer.eos_token_id
    model.generation_config.decoder_start_token_id = model.config.decoder_start_token_id
    model.generation_config.forced_bos_token_id = None if starts_from_it else first
    translator.spec = dataclasses.replace(
        spec, src_mark=marks[source], tgt_mark=marks[target], writes_mark=not starts_from_it
    )
    return True


def _code(side: str, options: NmtOptions, known: list[str]) -> str:
    given, column = getattr(options, f"{side}_lang"), getattr(options, side)
    wanted = given or column
    found = [code for code in known if code == wanted] or [
        code for code in known if language_code(code) == language_code(wanted)
    ]
    if len(found) != 1:
        choices = (
            f"It could be {listing(found)}."
            if found
            else f"{did_you_mean(wanted, known)} It has {listing(known, 12)}.".strip()
        )
        raise InputError(f"Say with --{side}-lang what {options.model} calls the language of {wanted}. {choices}")
    return found[0]


def default_size(pairs: int, device: torch.device) -> str:
    if device.type == "cpu":
        return "tiny" if pairs < 300_000 else "small"
    return "tiny" if pairs < 20_000 else "small" if pairs < 1_000_000 else "base"


def new_translator(train: pd.DataFrame, options: NmtOptions) -> Translator:
    assert options.size and options.src and options.tgt
    layers, width, heads, inner, _, _ = SIZES[options.size]
    require_fewer_layers(options, layers)
    tokenizer = _tokenizer(options.spm.paths[0].read_bytes() if options.spm else _learn_pieces(train, options))
    pad, end = tokenizer.pad_token_id, tokenizer.eos_token_id
    shape = {"layers": layers, "attention_heads": heads, "ffn_dim": inner}
    config = MarianConfig(
        **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in shape.items()},
        vocab_size=pad + 1,
        d_model=width,
        max_position_embeddings=512,
        activation_function="relu",
        scale_embedding=True,
        dropout=0.15 if options.dropout is None else options.dropout,
        pad_token_id=pad,
        decoder_start_token_id=pad,
        eos_token_id=end,
        forced_eos_token_id=None,
    )
    model = MarianMTModel(config)
    with torch.no_grad():
        # At the default scale, positions would drown the words.
        model.model.shared.weight.normal_(std=width**-0.5)[pad] = 0
        model.final_logits_bias[0, pad] = -1e4
    model.generation_config.update(num_beams=options.num_beams, max_length=512)
    return Translator(model, tokenizer, Spec(options.src, options.tgt, options.prefix or ""))


def _learn_pieces(train: pd.DataFrame, options: NmtOptions) -> bytes:
    assert options.size
    chosen = train.iloc[sample_positions(len(train), (options.spm_sentences or 2_000_000) // 2, options.seed)]
    sources, targets = sides(chosen)
    many_characters = has_no_spaces(sources) or has_no_spaces(targets)
    characters = len({character for text in (*sources, *targets) for character in text})
    most = options.vocab_size or SIZES[options.size][4] + (characters if characters > 500 else 0)
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*sources, *targets]),
            model_writer=model,
            model_type=options.spm_type or "bpe",
            vocab_size=most - 1,  # Padding is ours to add.
            hard_vocab_limit=False,
            character_coverage=options.character_coverage or (0.9995 if many_characters else 1.0),
            # The usual normalisation would turn Chinese punctuation into Western, which the references do not have.
            normalization_rule_name="identity",
            eos_id=0,
            unk_id=1,
            bos_id=-1,
            minloglevel=2,
        )
    except RuntimeError as error:
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise InputError(
                f"--vocab-size {most} has no room for the data's characters. Give more than {int(needed[1]) + 1}, "
                "or lower --character-coverage."
            ) from None
        raise InputError(f"SentencePiece could not learn pieces from this data: {error}") from error
    return model.getvalue()


def _tokenizer(serialised: bytes) -> MarianTokenizer:
    try:
        pieces = sentencepiece.SentencePieceProcessor(model_proto=serialised)
        names = [pieces.id_to_piece(number) for number in range(len(pieces)) if not pieces.is_control(number)]
    except RuntimeError:
        raise InputError("--spm is not a SentencePiece model. Give the .model file that spm_train wrote.") from None
    ordered = ["</s>", "<unk>", *(name for name in names if name not in ("</s>", "<unk>", "<pad>")), "<pad>"]
    with tempfile.TemporaryDirectory() as scratch:
        spm, vocabulary = Path(scratch, "pieces.model"), Path(scratch, "vocab.json")
        spm.write_bytes(serialised)
        write_json(vocabulary, {name: number for number, name in enumerate(ordered)})
        return MarianTokenizer(str(spm), str(spm), str(vocabulary))


def pretrained_translator(options: NmtOptions) -> Translator:
    assert options.model and options.src and options.tgt
    translator = Translator.load(options.model, dropout=options.dropout)
    if translator.spec.recipe != "base":
        translator = translator.plain()
    earlier, wanted = (
        [language_code(side.src or ""), language_code(side.tgt or "")] for side in (translator.spec, options)
    )
    prefix = options.prefix or (earlier == wanted and translator.spec.prefix) or _task_prefix(translator, options)
    require_fewer_layers(options, len(decoder_layers(translator.model)))
    is_steered = set_languages(translator, options)
    if earlier == wanted[::-1] and not (prefix or is_steered or options.trains_base):
        raise InputError(
            f"--model translates {earlier[0]} to {earlier[1]}. Swap --src and --tgt, or give --epochs to retrain it."
        )
    translator.spec = dataclasses.replace(translator.spec, src=options.src, tgt=options.tgt, prefix=prefix)
    return translator


def try_pretrained(options: NmtOptions) -> None:
    pretrained_translator(options)


def _task_prefix(translator: Translator, options: NmtOptions) -> str:
    tasks = getattr(translator.model.config, "task_specific_params", None) or {}
    known = {name: task["prefix"] for name, task in tasks.items() if name.startswith("translation_")}
    wanted = f"translation_{language_code(options.src or '')}_to_{language_code(options.tgt or '')}"
    if known and wanted not in known and options.prefix is None:
        raise InputError(
            f"{options.model} must be told what to translate, and {options.src} to {options.tgt} is not among its "
            f"tasks. Give --prefix; it was trained with {listing(map(repr, known.values()))}."
        )
    return str(known.get(wanted, "")) if options.prefix is None else ""
