"""Llama checkpoints of real sizes with random weights, which take the memory of trained ones."""

from pathlib import Path

from nbtrain.core.files import new_folder, write_json

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "30M": (384, 1024, 6, 6, 2),
    "135M": (576, 1536, 30, 9, 3),
    "500M": (1536, 4096, 16, 12, 4),
    "7B": (4096, 11008, 32, 32, 32),
}


def llama(size: str, parent: Path) -> str:
    """In bf16, a layer to a file. Every layer gets the same weights, so that none but one is ever in memory."""
    import torch
    import transformers
    from safetensors.torch import save_file

    if (folder := parent / f"llama-{size}").exists():
        return str(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    config = transformers.LlamaConfig(
        **dict(zip(_KEYS, SHAPES[size], strict=True)),
        vocab_size=len(tokenizer),
        tie_word_embeddings=size != "7B",
        eos_token_id=tokenizer.eos_token_id,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in transformers.LlamaForCausalLM(config).named_parameters()}
    files = {name: f"model-{name.split('.')[2] if '.layers.' in name else 'rest'}.safetensors" for name in shapes}
    drawn: dict[str, torch.Tensor] = {}

    def weight(name: str) -> torch.Tensor:
        if (kind := name.split(".", 3)[-1] if ".layers." in name else name) not in drawn:
            drawn[kind] = (torch.ones(shapes[name]) if "norm" in name else 0.02 * torch.randn(shapes[name])).bfloat16()
        return drawn[kind]

    with new_folder(folder) as scratch:
        for file in set(files.values()):
            save_file({name: weight(name) for name in files if files[name] == file}, scratch / file, {"format": "pt"})
        write_json(scratch / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
        config.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
    return str(folder)
