"""Runs some layers of a whole model, by running the model's own forward. `workloads.whole` explains the words.

Every stage calls the forward from its start. Up to the stage's first layer nothing is computed: each call of a part or
of torch is answered from a *tape* that the earlier stages have written. A tensor on the tape is a placeholder, unless
it is still needed, and has crossed with the tape. Then the stage's own layers run for real, and add to the tape. When
the next stage's first layer begins, the forward is stopped.

So the outer code takes the same branches on every stage, and takes them anew for each micro-batch. Nothing is traced
ahead of time that could be frozen.

    calls           sees the calls of modules and of torch, and says where in the code they are
    walk            follows a forward from layer to layer
    tape            writes and reads the results of calls
    outer_state     undoes what the outer code changes in Python objects
    leftovers       keeps what the next forward reads of that in a layer, and refuses any other read of it
    places          reads and writes a leftover, or puts stand-ins there
    outer_buffers   undoes changes to the outer modules' buffers, and notices those that an earlier stage would lack
    part_state      notices what changes in one part
    accesses        sees who reads and sets a module's attributes
    uses            allows what the rehearsal has seen do no harm
    others_parts    undoes what the outer code changes in other stages' parts, and refuses what would be lost
    shared_parts    refuses a change to only one copy of a part that several stages hold
    missed_changes  refuses a part's look at an attribute that another stage changes
    loss_changes    refuses a loss that changes the model
    own_parts       notices what the stage's parts change, and refuses that if other stages have copies of it
    rewinding       shows a recomputed part the attributes that its first run had
    stage_walk      reads the tape, computes the stage's layers, and stops
    stage_forward   puts a stage's layers into the model for a walk, and leaves the model as it was
"""
