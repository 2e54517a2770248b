"""%finetune: classification, regression, entity tagging and language modelling with Hugging Face models."""
