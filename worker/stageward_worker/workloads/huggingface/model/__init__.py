"""A pretrained model as a chain of layers. It may import `hub`, and knows nothing of the text.

`cut` makes the chain of the parts in `layers`, and `comparison` holds it against the whole. `weights` fills the layers,
`adapter` adds LoRA, and `pretrained` puts these together.
"""
