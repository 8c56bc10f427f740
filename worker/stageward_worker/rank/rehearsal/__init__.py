"""The rehearsal, which tries a workload out to learn what it takes to give the result of a plain training loop.

It does not look for known patterns in the code. It runs the real layers on the real data, one layer at a time, in the
ways that a job would, and compares. What a job can allow for goes into the `Findings`, and the rest is refused.

    rehearse          runs the checks below, in order
      data            whether a micro-batch is the same when it is asked for again
      whole_model     which layers a whole model has, and whether they compute what its own forward does
      building        whether the layers are the same when they are built in another order
      layers          what a layer changes, whether that can be restored, and how the layer may be run
      auxiliary_loss  whether a loss that a layer adds in its backward is scaled as a sum
      chunking        whether the last layer and the loss may run on a few tokens at a time
      side_channels   whether values pass between layers other than through their outputs
        idle_reads    whether a layer reads such a value with no effect yet
      optimizer       whether the updates are the same in parts as whole, and across a save
    layout            runs while the layers are measured, and checks the parameters that they share
      tensor_split    whether a layer is the same under tensor parallelism
      elementwise     whether the optimizer may be given pieces of parameters

The checks work with these:

    trial             runs forwards and backwards on one layer, and puts its state back
    dummy_training    runs the optimizer on small tensors in the parameters' place
    twins             tells which layers of a built-in workload are alike, so that one's trials hold for all
    unpicklable       tells whether state that cannot be pickled is made again when it is missing
    used_parameters   notes which parameters some code uses

It may import what `profiling` may, and `profiling` itself.
"""
