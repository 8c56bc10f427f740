"""The speed-ups of a training step. A job is right without any of them, and `pipeline` imports none.

    in_place_gradients   large linear layers and embeddings add their weight's gradient straight to `weight.grad`
    mixed_linear         the same for a linear module under bf16, with as little Python as may be
    casts                under bf16, a weight is cast once a step, and not for each micro-batch
    chunks               the last layer and the loss run on a few tokens at a time
    trusted_shapes       on a GPU, receives stop waiting for the sender to announce each message's shape

`layers` applies the first three, and `torch.compile`, to a layer. `model` has the subclasses of `Model` and `Stage`
that use the first four, and `trusted_shapes` has its own subclass of `Executor`.
"""
