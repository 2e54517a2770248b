"""The code with which each task's export is used, without nbtrain."""

from pathlib import Path
from typing import Any

from nbtrain.engines.finetune.data.entities import TAG, UNTAGGED, WORD
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.models.exports.record import ONNX_FILE
from nbtrain.models.exports.snippets import (
    Usage,
    generation_defaults,
    gguf_usage,
    loading_code,
    packages_of,
    pipeline_code,
)

_HEADS = {
    **dict.fromkeys(("classify", "multilabel", "regress"), ("ForSequenceClassification", "text-classification")),
    "ner": ("ForTokenClassification", "token-classification"),
    "lm": ("ForCausalLM", "text-generation"),
    "mlm": ("ForMaskedLM", "fill-mask"),
    "seq2seq": ("ForSeq2SeqLM", None),
    "qa": ("ForQuestionAnswering", "question-answering"),
    "embed": ("", "feature-extraction"),
}
_EXAMPLES: dict[str, Any] = {
    "lm": "Once upon a time",
    "mlm": "The weather today is [MASK].",
    "qa": ["Where did the ferry go?", "The ferry left on Monday and went to the island."],
}

_ONNX = f"""\
import numpy as np
import onnxruntime
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file(f"{{folder}}/tokenizer.json")  # It cuts and pads as training did.
session = onnxruntime.InferenceSession(f"{{folder}}/{ONNX_FILE}")

def run(encodings, *outputs):
    fields = {{"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}}
    names = [one.name for one in session.get_inputs()]
    return session.run(outputs, {{name: np.array([getattr(one, fields[name]) for one in encodings]) for name in names}})
"""
_ONNX_BATCHES = """
def outputs_of(texts, name):
    order = np.argsort([sum(one.attention_mask) for one in tokenizer.encode_batch(texts)])  # For less padding.
    batches = [[texts[row] for row in order[start : start + 16]] for start in range(0, len(texts), 16)]
    return np.concatenate([run(tokenizer.encode_batch(batch), name)[0] for batch in batches])[np.argsort(order)]
"""
_TORCH_LOGITS = """
def run(windows, *outputs):
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    arrays = {name: [getattr(one, fields[name]).tolist() for one in windows] for name in tokenizer.model_input_names}
    results = model(**transformers.BatchEncoding(arrays, tensor_type="pt").to(model.device))
    return [results[name].detach().float().cpu().numpy() for name in outputs]
"""
_IMPORTS = {"ner": "import re\n\n", "qa": "from types import SimpleNamespace\n\n"}
_ENTITIES = f"""
def entities(text):
    words = list(re.finditer({WORD.pattern!r}, text))
    tags, found, is_open = [], [], False
    while len(tags) < len(words):  # A long text is read in parts.
        tags += first_tags([word[0] for word in words[len(tags) :]]) or ["O"]
    for word, tag in zip(words, tags):
        if tag in {("O", "0", *UNTAGGED)!r}:
            is_open = False
            continue
        prefix, label = parts.groups() if (parts := re.fullmatch({TAG.pattern!r}, tag)) else ("I", tag)
        goes_on = is_open and prefix not in "BSU" and found[-1]["label"] == label
        start = found.pop()["start"] if goes_on else word.start()
        found.append({{"text": text[start : word.end()], "label": label, "start": start, "end": word.end()}})
        is_open = prefix not in "ELSU"
    return found

def predict(texts):
    return [entities(text) for text in texts]
"""


def usage_of(spec: Spec, export: Path, format: str, trusted: bool) -> Usage:
    text = "The soup was hot, and it came quickly."
    example = _EXAMPLES.get(spec.task) or (
        [text, *["It was good."] * (len(spec.text) - 1)] if _takes_pairs(spec) else text
    )
    head, task = _HEADS[spec.task]
    if format == "gguf":
        return gguf_usage(example, None)
    if format == "onnx":
        code = _IMPORTS.get(spec.task, "") + _ONNX + _in_onnx(spec)
        return Usage(
            "onnxruntime", ("onnxruntime", "tokenizers"), code, example, task, _on_passages(spec), tags=["onnx"]
        )
    runtime, packages = "peft" if format == "adapter" else "transformers", packages_of(format)
    if spec.task in ("seq2seq", "qa", "embed"):  # transformers 5 has no pipeline that does these.
        code = loading_code(export, format, f"AutoModel{head}", trusted) + _in_transformers(spec)
        imports = f"{_IMPORTS['qa']}import numpy as np\nfrom tokenizers import Tokenizer\n" * (spec.task == "qa")
        notes = "`sentence_transformers.SentenceTransformer(folder)` opens it too." * (spec.task == "embed")
        return Usage(
            runtime, packages, imports + code, example, task, notes * (format == "transformers") + _on_passages(spec)
        )
    code = pipeline_code(export, format, f"AutoModel{head}", trusted, str(task)) + _in_pipeline(spec, export)
    code = _IMPORTS.get(spec.task, "") + code
    return Usage(runtime if format == "adapter" else "transformers' pipeline", packages, code, example, task)


def _on_passages(spec: Spec) -> str:
    if spec.prefix_of(1) == spec.prefix:
        return ""
    return f"\n\nThis code reads queries. A passage gets the prefix `{spec.prefix_of(1)!r}` instead."


def _takes_pairs(spec: Spec) -> bool:
    return len(spec.text) > 1 and spec.task != "embed"


def _predict(result: str, *steps: str, arguments: str = "texts") -> str:
    return _function("predict", arguments, result, *steps)


def _function(name: str, arguments: str, result: str, *steps: str) -> str:
    return "".join([f"\ndef {name}({arguments}):\n", *(f"    {step}\n" for step in steps), f"    return {result}\n"])


def _in_pipeline(spec: Spec, export: Path) -> str:
    pairs = ['texts = [{"text": first, "text_pair": second} for first, second in texts]'] * _takes_pairs(spec)
    asked = f"pipe(texts, truncation=True, max_length={spec.max_length}, batch_size=16"
    match spec.task:
        case "classify":
            return _predict(f'[result["label"] for result in {asked})]', *pairs)
        case "regress":
            return _predict(f'[result["score"] for result in {asked}, function_to_apply="none")]', *pairs)
        case "multilabel":
            thresholds = dict(zip(spec.labels.names, _thresholds(spec), strict=True))
            chosen = 'sorted(one["label"] for one in row if one["score"] >= THRESHOLDS[one["label"]])'
            rows = f'rows = {asked}, top_k=None, function_to_apply="sigmoid")'
            return f"THRESHOLDS = {thresholds!r}\n" + _predict(f"[{chosen} for row in rows]", *pairs, rows)
        case "lm":
            written = '[pipe(text, **SETTINGS | settings)[0]["generated_text"] for text in texts]'
            return f"SETTINGS = {generation_defaults(export)!r}\n" + _predict(written, arguments="texts, **settings")
        case "mlm":
            masked = 'texts = [text.replace("[MASK]", pipe.tokenizer.mask_token) for text in texts]'
            return _predict('[pipe(text, top_k=1)[0]["token_str"].strip() for text in texts]', masked)
    tagging = """
def first_tags(words):
    \"\"\"A word's tag is that of its first token.\"\"\"
    [tokens] = pipe([words], is_split_into_words=True, ignore_labels=[])
    word_ids = pipe.tokenizer(words, is_split_into_words=True, truncation=True).word_ids()
    tags = {word_ids[token["index"]]: token["entity"] for token in reversed(tokens)}
    return [tags.get(word, "O") for word in range(max(tags, default=-1) + 1)]
"""
    return tagging + _ENTITIES


def _in_onnx(spec: Spec) -> str:
    labels = f"\nLABELS = {spec.labels.names!r}\n"
    logits = (
        'outputs_of([tuple(pair) for pair in texts], "logits")' if _takes_pairs(spec) else 'outputs_of(texts, "logits")'
    )
    match spec.task:
        case "classify":
            return _ONNX_BATCHES + labels + _predict(f"[LABELS[row.argmax()] for row in {logits}]")
        case "regress":
            return _ONNX_BATCHES + _predict(f"{logits}[:, 0].tolist()")
        case "multilabel":
            chosen = f"chosen = 1 / (1 + np.exp(-{logits})) >= THRESHOLDS"
            listed = _predict("[sorted(LABELS[number] for number in np.flatnonzero(row)) for row in chosen]", chosen)
            return f"{_ONNX_BATCHES}{labels}THRESHOLDS = {_thresholds(spec)!r}\n{listed}"
        case "embed":
            return _ONNX_BATCHES + _predict(f'outputs_of({_prefixed(spec)}, "sentence_embedding")')
        case "qa":
            return _answering(spec, "tokenizer")
    tagging = """
def first_tags(words):
    \"\"\"A word's tag is that of its first token.\"\"\"
    encoding = tokenizer.encode(words, is_pretokenized=True)
    tokens = zip(encoding.word_ids, run([encoding], "logits")[0][0].argmax(1))
    tags = {word: LABELS[tag] for word, tag in reversed(list(tokens)) if word is not None}
    return [tags.get(word, "O") for word in range(max(tags, default=-1) + 1)]
"""
    return labels + tagging + _ENTITIES


def _in_transformers(spec: Spec) -> str:
    if spec.task == "qa":
        return _TORCH_LOGITS + _answering(spec, "Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())")
    encode = f'inputs = tokenizer(text, truncation=True, max_length={spec.max_length}, return_tensors="pt")'
    encode += ".to(model.device)"
    if spec.task == "embed":
        vector = {"cls": "states[0]", "lasttoken": "states[-1]"}.get(str(spec.pooling), "states.mean(0)")
        steps = [encode, "[states] = model(**inputs).last_hidden_state.detach().float()", f"vector = {vector}"]
        single = _function("embed", "text", "(vector / vector.norm()).cpu().numpy()", *steps)
        return single + _predict(f"[embed(text) for text in {_prefixed(spec)}]")
    decoded = "tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()"
    joining = [f'text = "\\n".join(f"{{name}}: {{part}}" for name, part in zip({spec.text!r}, text))'] * _takes_pairs(
        spec
    )
    joining += [f"text = {spec.prefix!r} + text"] if spec.prefix else []
    single = _function(
        "write", "text, **settings", decoded, *joining, encode, "[ids] = model.generate(**inputs, **settings)"
    )
    return single + _predict("[write(text, **settings) for text in texts]", arguments="texts, **settings")


def _answering(spec: Spec, tokenizer: str) -> str:
    """Given `run`, which takes windows with the fields of an Encoding."""
    abstaining = '[(min(nulls), "")]' if spec.may_abstain else '[(-np.inf, "")]'
    return f"""
reader = {tokenizer}
reader.no_truncation()

def answer(question, context):
    \"\"\"A long context is read in windows that overlap.\"\"\"
    whole = reader.encode(question.strip(), context.rstrip())
    special, asked, given = ([at for at, own in enumerate(whole.sequence_ids) if own == side] for side in (None, 0, 1))
    asked = asked[: ({spec.max_length} - len(special)) // 2]
    room = {spec.max_length} - len(special) - len(asked)
    overlap, spans, nulls = min({spec.stride}, 3 * room // 4), [], []
    for begin in range(0, max(len(given) - overlap, 1), room - overlap):
        kept = sorted(special + asked + given[begin : begin + room])
        window = {{name: np.take(getattr(whole, name), kept) for name in ("ids", "attention_mask", "type_ids")}}
        [starts], [ends] = run([SimpleNamespace(**window)], "start_logits", "end_logits")
        offsets = np.take(whole.offsets, kept, axis=0)
        inside = np.flatnonzero(np.isin(kept, given) & (offsets[:, 1] > offsets[:, 0]))
        for first in inside:
            last = max((at for at in inside if 0 <= at - first < {spec.longest_answer}), key=ends.__getitem__)
            spans.append((starts[first] + ends[last], context[offsets[first, 0] : offsets[last, 1]].lstrip()))
        nulls.append(starts[0] + ends[0])
    return max(spans + {abstaining})[1]

def predict(pairs):
    return [answer(question, context) for question, context in pairs]
"""


def _thresholds(spec: Spec) -> list[float]:
    return list(spec.thresholds or [0.5] * len(spec.classes))


def _prefixed(spec: Spec) -> str:
    return f"[{spec.prefix!r} + text for text in texts]" if spec.prefix else "texts"
