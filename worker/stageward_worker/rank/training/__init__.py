"""The step loop, and an owner for each thing that comes before, within and after a step.

    attempt       connects, has `resuming` find the step to go on from, and starts the `loop`
    loop          run the plan, commit, update, and then what follows a step
    step          runs the plan: the forwards, the backwards and the sums of gradients
    committing    this rank's side of the commit, with `non_finite_steps` for a loss or a gradient that is not finite
    late_writes   passes on the outside state that `late_changes` has found to change for the first time
    shared_reads  tries the `suspect_forwards` with the `stage_writes` that the other stages have left
    audit, evaluation, metrics, timelines, checkpointing    what follows a step
    rank_state    what outlasts an attempt
    saving        carries out the orders to save, or to convert a snapshot, with no attempt

It may import `speed`, `pipeline`, `storage` and the packages below them.
"""
