"""Run a model of photos."""

import numpy as np
from PIL import Image, ImageOps

folder = IS_ONNX = FOLDER = SIZE = MEAN = DEVIATION = ...


def opened(file):
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode.startswith(("I", "F")):  # It has over 8 bits, and its brightest pixel tells how many.
        values = np.nan_to_num(np.asarray(image, dtype=float)).clip(0)
        top = 1 if image.mode == "F" and values.max() <= 1 else 2 ** max(int(values.max()).bit_length(), 8) - 1
        image = Image.fromarray((values * 255 / top).round().astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


if IS_ONNX:
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")

    def run(image):
        pixels = (np.asarray(image.resize(SIZE, Image.Resampling.BICUBIC)) / 255 - MEAN) / DEVIATION
        return session.run(["logits"], {"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32)})[0]
else:
    import transformers

    from nbtrain.export.snippets.model import model

    processor = transformers.AutoImageProcessor.from_pretrained(FOLDER)

    def run(image):
        inputs = processor(images=image, return_tensors="pt").to(model.device, model.dtype)
        return model(**inputs).logits.detach().float().cpu().numpy()


def logits_of(files):
    return np.concatenate([run(opened(file)) for file in files])
