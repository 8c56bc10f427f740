"""The work behind `stageward launch`, which stands in for torchrun.

`flags` reads torchrun's command line, `meeting` brings the nodes together, and `node` runs this node's part of the job.
The first node has a coordinator of its own, and every node has an agent. All may import whatever `stageward_cli` may.
"""
