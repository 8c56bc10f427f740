"""A workload that gives a whole `model()`, and no chain of layers.

The model keeps its own modules and its own forward. These words describe how it is divided:

    part          a module that runs as a whole, such as a block, an embedding or a head
    outer code    the forwards of all modules around the parts, which decide what is called with what
    layer         some parts that run one after another, with the tensors that the outer code uses meanwhile

`outline` says which these are, as the rehearsal has found them. `building`, `weights` and `tensors` give a module its
values only while a layer holds it. `chain` makes the layers, and `workload` presents them as a hand-written chain.
`rank.own_forward` runs them.
"""
