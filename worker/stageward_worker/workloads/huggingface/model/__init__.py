"""A pretrained model as a chain of layers. It may import `hub`, and knows nothing of the text.

`cut` makes the chain from the classes in `layers`, and `comparison` checks it against the whole model. `weights` fills
the layers from the files that `tensor_files` opens. `adapter` adds LoRA, and `initial_adapter` reads a saved adapter to
start from. `pretrained` puts these together.
"""
