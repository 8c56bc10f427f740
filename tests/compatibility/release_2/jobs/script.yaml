# It has every key of a script job, and no value is the default, apart from the version.
version: 1
name: every key of a script
script:
  command: ./train.sh --lr 3e-4
  nodes: 2
  ranks_per_node: 4
  no_python: true
  role: trainer
  run_id: first
  master_port: 29400
  shutdown_s: 5
device: cuda
output: ../results
timeouts: {startup_s: 300, compute_s: 60, eval_s: 200, checkpoint_s: 100, node_s: 2.5, transfer_s: 4}
max_recoveries: 1
env: {NCCL_DEBUG: WARN}
files: {notes.txt: SGVsbG8uCg==}
