"""The agent's side of a script's kept state. What is in a snapshot is up to `script/keeping`, in the rank.

| Module | Its concern |
|---|---|
| `parts` | One rank's part of a snapshot: a folder of files, packed into a slot |
| `packer` | Taking each new part into memory, and sending its copy |
| `disk` | The state that outlasts the job |
| `job_state`, `node_state` | All that one job has on this node, which outlives its ranks, and all such jobs |
| `rank_end` | Answering one rank, and reporting in its name |
"""
