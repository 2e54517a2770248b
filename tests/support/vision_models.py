"""Vision-language models of each family, with random weights and real processors."""

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

_TEXT = "A Red red Blue blue Green green square. What colour is it? Which shade? Dark, dark Light. User: Assistant:"
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = _SIZES | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize }}:{% for part in message['content'] %}"
    "{{ IMAGE if part['type'] == 'image' else ' ' + part['text'] }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def _chat_tokenizer(*marks, **named):
    trained = ByteLevelBPETokenizer()
    special = ["<pad>", "<end>", *marks, *named.values()]
    trained.train_from_iterator([_TEXT] * 5, vocab_size=340, special_tokens=special, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, pad_token="<pad>", eos_token="<end>", extra_special_tokens=named
    )


def _text(tokenizer, **more):
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 0, "vocab_size": len(tokenizer)}
    return _SIZES | ids | {"num_key_value_heads": 2, "initializer_range": 0.15} | more


def _word_tokenizer():
    words = sorted(set("".join(c if c.isalpha() else " " for c in _TEXT.lower()).split()))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *".,?"]
    return transformers.BertTokenizer(vocab={piece: number for number, piece in enumerate(pieces)})


def _clip_images():
    return transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})


def smolvlm():
    tokenizer = _chat_tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    template = _TEMPLATE.replace("IMAGE", "'<image>'")
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    config = transformers.Idefics3Config(
        vision_config=_VISION, text_config=_text(tokenizer), image_token_id=2, scale_factor=2, pad_token_id=0
    )
    return config, processor


def llava():
    tokenizer = _chat_tokenizer(image_token="<image>")
    processor = transformers.LlavaProcessor(
        _clip_images(),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE.replace("IMAGE", "'<image>'"),
    )
    return transformers.LlavaConfig(vision_config=_VISION, text_config=_text(tokenizer), image_token_index=2), processor


def qwen():
    tokenizer = _chat_tokenizer("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    images = transformers.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 1 << 20})
    template = _TEMPLATE.replace("IMAGE", "'<|vision_start|><|image_pad|><|vision_end|>'")
    processor = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), template)
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 8}
    vision |= {"out_hidden_size": 32, "deepstack_visual_indexes": [0], "initializer_range": 0.2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    config = transformers.Qwen3VLConfig(
        vision_config=vision,
        text_config=_text(tokenizer, head_dim=16, rope_parameters=rope),
        image_token_id=2,
        video_token_id=3,
        vision_start_token_id=4,
        vision_end_token_id=5,
    )
    return config, processor


def gemma3():
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _chat_tokenizer(**marks)
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    template = _TEMPLATE.replace("IMAGE", "'<start_of_image>'")
    processor = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=4)
    text = _text(tokenizer, head_dim=16, sliding_window=16, layer_types=["sliding_attention", "full_attention"])
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    config = transformers.Gemma3Config(text_config=text, vision_config=_VISION, mm_tokens_per_image=4, **ids)
    return config, processor


def blip():
    tokenizer = _word_tokenizer()
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3}
    config = transformers.BlipConfig(text_config=_SIZES | ids, vision_config=_VISION, initializer_range=0.2)
    return config, transformers.BlipProcessor(
        transformers.BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer
    )


def git():
    tokenizer = _word_tokenizer()
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 2, "eos_token_id": 3, "initializer_range": 0.15}
    return transformers.GitConfig(vision_config=_VISION, **_SIZES, **ids), transformers.GitProcessor(
        _clip_images(), tokenizer
    )


def saved(family, folder, dtype=torch.float32):
    config, processor = family()
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if family is gemma3:  # It starts at zero, through which nothing is seen.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
