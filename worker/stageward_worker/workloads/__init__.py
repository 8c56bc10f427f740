"""What a job trains: the contract that a user's class has to meet, and the built-in workload for Hugging Face models.

`loading` builds a job's workload, and `contract` wraps it in checks. `sampler` decides the order of the examples, and
`dataset` reads a user's dataset in that order. `optimizers` presents several optimizers as one. `whole` divides a model
that is given whole, and `huggingface` is the built-in workload.

It may import the core and torch, and nothing of `rank`. A workload does not know how it is divided among ranks.
"""
