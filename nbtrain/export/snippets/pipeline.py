"""Load a model as one of transformers' pipelines."""

import transformers

FOLDER = HUB_TASK = IS_ADAPTER = ...

if IS_ADAPTER:
    from nbtrain.export.snippets.model import model

    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)
    pipe = transformers.pipeline(HUB_TASK, model, tokenizer=tokenizer)
else:
    pipe = transformers.pipeline(HUB_TASK, FOLDER, model_kwargs={"use_kernels": False})
