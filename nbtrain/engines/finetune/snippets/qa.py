"""Use a model that answers questions."""

from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer

IS_ONNX = FOLDER = MAX_LENGTH = STRIDE = LONGEST_ANSWER = MAY_ABSTAIN = ...

if IS_ONNX:
    from nbtrain.export.snippets.onnx import run, tokenizer

    reader = tokenizer
else:
    import transformers

    from nbtrain.export.snippets.model import model

    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)

    def run(windows, *outputs):
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        names = tokenizer.model_input_names
        arrays = {name: [getattr(one, fields[name]).tolist() for one in windows] for name in names}
        results = model(**transformers.BatchEncoding(arrays, tensor_type="pt").to(model.device))
        return [results[name].detach().float().cpu().numpy() for name in outputs]

    reader = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
reader.no_truncation()


def answer(question, context):
    """Read a long context in windows that overlap."""
    whole = reader.encode(question.strip(), context.rstrip())
    special, asked, given = ([at for at, own in enumerate(whole.sequence_ids) if own == side] for side in (None, 0, 1))
    asked = asked[: (MAX_LENGTH - len(special)) // 2]
    room = MAX_LENGTH - len(special) - len(asked)
    overlap, spans, nulls = min(STRIDE, 3 * room // 4), [], []
    for begin in range(0, max(len(given) - overlap, 1), room - overlap):
        kept = sorted(special + asked + given[begin : begin + room])
        window = {name: np.take(getattr(whole, name), kept) for name in ("ids", "attention_mask", "type_ids")}
        [starts], [ends] = run([SimpleNamespace(**window)], "start_logits", "end_logits")
        offsets = np.take(whole.offsets, kept, axis=0)
        inside = np.flatnonzero(np.isin(kept, given) & (offsets[:, 1] > offsets[:, 0]))
        for first in inside:
            last = max((at for at in inside if 0 <= at - first < LONGEST_ANSWER), key=ends.__getitem__)
            spans.append((starts[first] + ends[last], context[offsets[first, 0] : offsets[last, 1]].lstrip()))
        nulls.append(starts[0] + ends[0])
    if MAY_ABSTAIN:
        spans.append((min(nulls), ""))
    return max(spans, default=(0, ""))[1]


def predict(pairs):
    return [answer(question, context) for question, context in pairs]
