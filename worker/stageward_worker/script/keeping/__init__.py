"""Keeps a script's training state from within its own process, and gives it back after a restart.

A snapshot is a folder of files, which the script's framework writes and reads with its own code. The agent takes the
folder into its memory, copies it to another node, and writes it to disk if the job ends unfinished.

| Module | Its concern |
|---|---|
| `start` | Waits for the script to import a framework, or `stageward` |
| `frameworks`, `loop` | How to save and load: for a Trainer, for Lightning, and for `stageward.keep` |
| `resharding` | Loading what another number of ranks has saved |
| `run` | When to take a snapshot, and which one to go on from |
| `meetings` | How the ranks agree on that |
| `randomness` | The random generators |
| `gpus` | Which GPUs are this rank's own |
| `agent_link` | The questions that a rank asks its agent |

It runs in the user's Python, so it needs only the standard library and what the script itself has imported.
"""
