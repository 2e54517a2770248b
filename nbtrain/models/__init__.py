"""Hugging Face models: loading, LoRA, generation and attention weights."""
