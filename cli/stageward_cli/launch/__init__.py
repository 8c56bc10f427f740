"""The work behind `stageward launch`, which stands in for torchrun.

`parser` defines torchrun's command line, of which `flags` makes a job, and `rendezvous` reads how the nodes find each
other. `meeting` brings them together, over the connections of `peers`, and `node` runs this node's part of the job. The
first node has a coordinator of its own, and every node has an agent. `leader` follows the job on the first node, and
`member` on the others. `screen` prints their messages, and `completion` writes a shell's completion script.
"""
