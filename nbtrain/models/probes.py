"""What `nbtrain doctor` needs of torch: the devices that it sees, and tiny models that no hub has to provide."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from nbtrain.training.ranks import cuda_problem, driver_version, has_bf16

_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def describe_devices(gpus: int) -> dict[str, str]:
    """Return a description of each value of --device. `gpus` is how many the driver lists."""
    devices = {"cpu": f"{torch.get_num_threads()} threads{', bf16' if has_bf16(torch.device('cpu')) else ''}"}
    driver = ".".join(map(str, driver_version() or ["unknown"]))
    for number in range(gpus):
        description = f"torch for CUDA {torch.version.cuda}, driver for CUDA {driver}"
        if not cuda_problem(number):
            card = torch.cuda.get_device_properties(number)
            size = f"{card.total_memory / 2**30:.0f} GiB"
            description = f"{card.name}, {size}, compute capability {card.major}.{card.minor}, {description}"
        devices[f"cuda:{number}"] = description
    return devices | ({"mps": "Apple's GPU"} if torch.backends.mps.is_available() else {})


def build_models(folder: Path, words: list[str]) -> None:
    """Save an `encoder` and a `decoder` with random weights, which know these words."""
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<end>", "<unknown>", *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", unk_token="<unknown>"
    )
    shared = _SIZES | {"vocab_size": len(vocabulary), "pad_token_id": 0, "initializer_range": 0.1}
    decoder = transformers.LlamaConfig(**shared, num_key_value_heads=2, bos_token_id=1, eos_token_id=1)
    torch.manual_seed(0)
    transformers.BertForMaskedLM(transformers.BertConfig(**shared)).save_pretrained(folder / "encoder")
    transformers.LlamaForCausalLM(decoder).save_pretrained(folder / "decoder")
    for name in ("encoder", "decoder"):
        tokenizer.save_pretrained(folder / name)
