"""Load a transformers model, whole or as an adapter over its base."""

import transformers

folder = FOLDER = SOURCE = BASE = IS_ADAPTER = IN_FOUR_BITS = GENERATES = ...

if IS_ADAPTER:
    import peft

    config = transformers.AutoConfig.from_pretrained(SOURCE)
    base = transformers.AUTO_MODEL.from_pretrained(
        BASE,
        config=config,
        dtype="auto",
        ignore_mismatched_sizes=True,
        use_kernels=False,
    )
    if IN_FOUR_BITS:
        for layer in base.modules():  # bitsandbytes' kernel for some CPUs rounds to bf16, and fails on some widths.
            layer.support_avx512bf16_for_cpu = False
    if GENERATES:
        base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model = peft.PeftModel.from_pretrained(base, folder).get_base_model()
else:
    model = transformers.AUTO_MODEL.from_pretrained(FOLDER, use_kernels=False)
