"""A rank: the process that holds some stages of the model and runs its list of the plan.

The `fork_server` starts a `process`, which carries out the coordinator's `orders`: to `probe` the workload, to train,
or to save. Those put the packages below together, and each package may import only the ones listed after it:

    training      the step loop, and what follows a step
    rehearsal     runs the workload before step 1, and refuses a job that would differ from a plain loop
    profiling     measures the layers and the link, for the planner
    speed         the speed-ups of a step, which a job is also right without
    pipeline      a step in its plain form: forwards, backwards, transfers and the commit
    own_forward   runs some layers of a model that is given whole
    storage       the output folder: checkpoints, metrics and the exported model
    state         the training state, and its snapshots
    parallel      tensor and data parallelism
    comm          streams, messages and collectives, on CUDA and on the CPU
    monitoring    what the rank reports about itself
"""
