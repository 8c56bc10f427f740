"""Causal language models from Hugging Face, trained on text files.

`cut` makes a chain of layers of the model, `comparison` holds that against the whole, and `weights` fills the layers.
`tokens` and `batches` make micro-batches of the text, unless `structured` finds that it is no plain text. The package
may import the workload contract, and is the only one that imports `transformers`.
"""
