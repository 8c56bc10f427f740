"""Large linear layers and embeddings, whose weight gradients are added up in place.

Autograd makes a new gradient for each micro-batch, as large as the weight, and then adds that to the step's sum. For a
language model's head that is gigabytes of traffic, and for an embedding it is nearly all zeros.

    modules     gives a layer's modules a forward that calls `functions`
    functions   the autograd functions, which add to the sum where autograd itself would have
    kernels     the matrix multiplications that those compute with
    compiled    does for a compiled graph what `modules` does for a layer, by putting `taps` on it
    taps        let the factors of a weight's gradient out of a compiled backward

Tensor parallelism builds its splits on these functions, so that several splits can share one all-reduce.
"""
