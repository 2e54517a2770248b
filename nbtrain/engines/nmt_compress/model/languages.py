"""Tell NLLB, M2M-100 and mBART which languages to translate between."""

import dataclasses
import re

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.data.languages import language_code
from nbtrain.engines.nmt_compress.model.translator import Translator
from nbtrain.engines.nmt_compress.options import NmtOptions

_MARK = re.compile(r"__(\w{2,3})__|([a-z]{3}_[A-Z][a-z]{3})|([a-z]{2}_[A-Z]{2})")


def set_languages(translator: Translator, options: NmtOptions) -> bool:
    """False for a model that knows one direction only."""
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
