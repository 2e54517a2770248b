"""Translate in CTranslate2."""

import ctranslate2

folder = HAS_PIECES = SHARES_PIECES = SOURCE_MARK = TARGET_MARK = WRITES_MARK = ...
HAS_PREFIX = PREFIX = STRETCH = BEAMS = ...

translator = ctranslate2.Translator(folder)
if HAS_PIECES:
    import sentencepiece

    if SHARES_PIECES:
        source = target = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer/sentencepiece.bpe.model")
    else:
        source = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer/source.spm")
        target = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer/target.spm")

    def encode(text):
        if SHARES_PIECES:
            return [SOURCE_MARK, *source.encode(text, out_type=str), "</s>"]
        else:
            return [*source.encode(text, out_type=str), "</s>"]

    def decode(pieces):
        return target.decode([piece for piece in pieces if piece != "<unk>"]).replace("\u2581", " ")
else:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer/tokenizer.json")

    def encode(text):
        return tokenizer.encode(text).tokens

    def decode(pieces):
        return tokenizer.decode([tokenizer.token_to_id(piece) for piece in pieces])


def translate(text):
    if HAS_PREFIX:
        text = PREFIX + text
    pieces = encode(text)
    settings = {"beam_size": BEAMS, "max_decoding_length": min(int(STRETCH * len(pieces)) + 10, 511)}
    if WRITES_MARK:
        [result] = translator.translate_batch([pieces], [[TARGET_MARK]], **settings)
        return " ".join(decode(result.hypotheses[0][1:]).split())
    else:
        [result] = translator.translate_batch([pieces], **settings)
        return " ".join(decode(result.hypotheses[0]).split())


def predict(texts):
    return [translate(text) for text in texts]
