#!/bin/bash
# Runs one job within an allocation:  sbatch --nodes 4 --gpus-per-node 8 deploy/stageward.sbatch job.yaml
# A node more than the job needs is a spare. Without GPUs, set SLOTS to the ranks for each node.
# With 'resume: true' and an 'output' in the job file, a requeued job goes on from its newest checkpoint.
#SBATCH --job-name=stageward
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
set -euo pipefail

job=$1
host=${COORDINATOR_HOST:-$(hostname)}
port=$((20000 + SLURM_JOB_ID % 5000 * 2))
STAGEWARD_STATE=$(mktemp -d)
STAGEWARD_TOKEN=$(head -c 32 /dev/urandom | base64)
export STAGEWARD_STATE STAGEWARD_TOKEN STAGEWARD_ADDRESS=127.0.0.1:$port

finish() {
    jobs -p | xargs -r kill
    wait
    rm -r "$STAGEWARD_STATE"
}
trap finish EXIT

stageward coordinator --http "$STAGEWARD_ADDRESS" --grpc "$host:$((port + 1))" &
coordinator=$!
until stageward nodes >/dev/null 2>&1; do
    kill -0 $coordinator
    sleep 1
done

STAGEWARD_TOKEN=$(cat "$STAGEWARD_STATE/agent-token") srun --no-kill --kill-on-bad-exit=0 \
    stageward worker --coordinator "$host:$((port + 1))" ${SLOTS:+--slots "$SLOTS"} &

id=$(stageward submit --detach --idempotency-key slurm "$job")
trap 'stageward stop "$id"; exit' USR1 # Five minutes before the time limit: save and stop.
stageward submit --idempotency-key slurm "$job" &
wait $!
