"""Caption photos with a vision-language model."""

import transformers
from PIL import Image, ImageOps

from nbtrain.export.snippets.model import model

FOLDER = IS_CHAT = DROPS_END = IS_SQUARED = SIDE = IS_ASKED = PROMPT = BEAMS = NEW_TOKENS = ...

processor = transformers.AutoProcessor.from_pretrained(FOLDER)


def caption(photo, prompt):
    image = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
    if IS_SQUARED:
        image = image.resize((SIDE, SIDE))
    if IS_CHAT:
        content = [{"type": "image"}, {"type": "text", "text": prompt}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        has_start = text.startswith(processor.tokenizer.bos_token or "\0")
        inputs = processor(images=[image], text=[text], add_special_tokens=not has_start, return_tensors="pt")
        start = inputs["input_ids"].shape[1]
    else:
        inputs = processor(images=[image], text=[prompt], return_tensors="pt")
        start = inputs["input_ids"].shape[1] - 1
        if DROPS_END:
            inputs.update({name: inputs[name][:, :start] for name in ("input_ids", "attention_mask")})
            inputs.pop("token_type_ids", None)
    inputs = inputs.to(model.device, model.dtype)
    ids = model.generate(**inputs, num_beams=BEAMS, min_new_tokens=1, max_new_tokens=NEW_TOKENS)
    return processor.decode(ids[0, start:], skip_special_tokens=True).strip()


def predict(inputs):
    if IS_ASKED:
        return [caption(photo, prompt) for photo, prompt in inputs]
    else:
        return [caption(photo, PROMPT) for photo in inputs]
