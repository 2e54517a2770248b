"""The formats that a Hugging Face model is written in."""
