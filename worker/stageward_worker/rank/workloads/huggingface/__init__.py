"""Causal language models from Hugging Face, trained on text files."""
