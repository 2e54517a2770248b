"""The code with which plain transformers uses an exported vision-language model."""

from pathlib import Path

from nbtrain.core.files import read_json
from nbtrain.engines.caption.spec import PretrainedSpec
from nbtrain.models.exports.record import SOURCE
from nbtrain.models.exports.snippets import Usage, loading_code, packages_of

_CHAT = """\
    content = [{"type": "image"}, {"type": "text", "text": prompt}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    has_start = text.startswith(processor.tokenizer.bos_token or "\\0")
    inputs = processor(images=[image], text=[text], add_special_tokens=not has_start, return_tensors="pt")
    start = inputs["input_ids"].shape[1]
"""
_PLAIN = """\
    inputs = processor(images=[image], text=[prompt], return_tensors="pt")
    start = inputs["input_ids"].shape[1] - 1
"""
_WITHOUT_END = """\
    inputs.update({name: inputs[name][:, :start] for name in ("input_ids", "attention_mask")})
    inputs.pop("token_type_ids", None)
"""


def pretrained_usage(export: Path, format: str, spec: PretrainedSpec, trusted: bool) -> Usage:
    family = (read_json(export / "config.json") or read_json(export / SOURCE / "config.json"))["model_type"]
    is_chat = any(export.glob("chat_template.*"))
    squared = f".resize(({spec.square}, {spec.square}))" if spec.square else ""
    calls = (
        "caption(photo, prompt) for photo, prompt"
        if spec.prompt is None
        else f"caption(photo, {spec.prompt!r}) for photo"
    )
    code = f"""\
from PIL import Image, ImageOps
{loading_code(export, format, "AutoModelForImageTextToText", trusted, "processor")}
def caption(photo, prompt):
    image = ImageOps.exif_transpose(Image.open(photo)).convert("RGB"){squared}
{_CHAT if is_chat else _PLAIN if family == "blip" else _PLAIN + _WITHOUT_END}\
    inputs = inputs.to(model.device, model.dtype)
    ids = model.generate(**inputs, num_beams={spec.num_beams}, min_new_tokens=1, max_new_tokens={spec.max_new_tokens})
    return processor.decode(ids[0, start:], skip_special_tokens=True).strip()

def predict(inputs):
    return [{calls} in inputs]
"""
    example = ("photo.jpg", "What is in the picture?") if spec.prompt is None else "photo.jpg"
    task = "image-text-to-text" if is_chat else "image-to-text"
    return Usage("transformers", (*packages_of(format), "torchvision", "pillow"), code, example, task)
