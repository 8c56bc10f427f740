"""A rank: the process that holds some stages of the model and runs its list of the plan.

The `fork_server` starts a `process`, which carries out the coordinator's orders. Each order to train is one `attempt`,
which begins by `resuming`. After a job has changed its size, a `conversion` makes its snapshots fit.

Those put the packages below together, and each package may import only the ones listed after it:

    profiling     measures and checks the workload before the job is planned
    pipeline      runs a step: forwards, backwards, transfers and the commit
    storage       the output folder: checkpoints, metrics and the exported model
    state         the training state, and its snapshots
    parallel      tensor and data parallelism
    comm          streams, messages and collectives, on CUDA and on the CPU
    products      large linear layers and embeddings, which add up their gradients in place
    monitoring    what the rank reports about itself
"""
