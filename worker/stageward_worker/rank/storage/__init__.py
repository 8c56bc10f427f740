"""What a job writes to its `output` folder: checkpoints, the exported model, and rank 0's small `results` files.

A write that fails is reported as a problem and tried again, and never ends the job by itself. `checkpoints` is the
format, made of each rank's `parts`, and `manifests` tells whether a folder is one sound checkpoint. The `saver` writes
them while training goes on. `reruns` checks a job that resumes against its checkpoint's `settings`.

It may import `state`, `parallel`, `comm` and `monitoring`, and knows nothing of stages or ops.
"""
