"""Causal language models from Hugging Face, trained on text files.

`cut` makes a chain of layers of the model, and `weights` fills them. `tokens` and `batches` make micro-batches of the
text. It may import the workload contract, and is the only package that imports `transformers`.
"""
