"""Causal language models from Hugging Face, trained on text or on conversations.

`model` makes a chain of layers of the model, `text` makes micro-batches of the data, and `workload` joins the two.
`hub` loads whatever is given by name, and `wording` has what their messages share. The package may import the workload
contract, and is the only one that imports `transformers`, `datasets` and `peft`.
"""
