"""The rehearsal, which tries a workload out to learn what it takes to give the result of a plain training loop.

It does not look for known patterns in the code. It runs the real layers on the real data, one layer at a time, in the
ways that a job would, and compares. What a job can allow for goes into the `Findings`, and the rest is refused.

    rehearse        puts the parts below together
    data            asks for the same micro-batches again
    building        builds the layers in another order
    trial           plays forwards and backwards on one layer, and puts its state back
    layers          what those plays have to show
    injected        whether a loss that a layer injects is scaled as a sum
    unpicklable     whether state that cannot be pickled is made again when it is missing
    chunking        whether the last layer and the loss may run on a few tokens at a time
    side_channels   values that pass between layers other than through their outputs
    stand_ins       tensors in the parameters' place, and an optimizer at work on them
    optimizer       updates those stand-ins: whole, in parts, and across a save

It may import what `profiling` may, and `layer_probe`.
"""
