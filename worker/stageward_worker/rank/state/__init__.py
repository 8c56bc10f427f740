"""A rank's training state, and the forms in which it is kept in memory.

    training_state  the one list of what the state consists of, through which all the others read and write it
    replay          undoes a step or an evaluation, so that it can be run again
    snapshots       keeps the state in the agent's memory, by way of `pickling`
    copies          compares the parameters of which several ranks hold a copy
    data_uses       notices weights that are changed through `.data`
    objects         finds the state in plain Python objects: a layer's, an optimizer's and the workload's

It may import `parallel`, `comm` and `monitoring`, and knows nothing of stages or ops.
"""
