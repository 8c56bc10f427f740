#!/bin/bash
# Runs one job within an allocation:  sbatch --nodes 4 --gpus-per-node 8 deploy/stageward.sbatch job.yaml
# A node more than the job needs is a spare. Without GPUs, set SLOTS to the ranks for each node.
# Five minutes before the time limit, the job saves and is requeued. It then goes on from its newest checkpoint.
#SBATCH --job-name=stageward
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

# RDMA locks memory, and Slurm passes on the limit of the shell that has submitted the job, which is often a low one.
ulimit -S -l hard

job=$1
host=${COORDINATOR_HOST:-$(hostname)}
port=$((20000 + SLURM_JOB_ID % 5000 * 2))
STAGEWARD_STATE=$(mktemp -d)
STAGEWARD_TOKEN=$(head -c 32 /dev/urandom | base64)
export STAGEWARD_STATE STAGEWARD_TOKEN STAGEWARD_ADDRESS=127.0.0.1:$port

finish() {
    jobs -pr | xargs -r kill || true
    wait
    rm -r "$STAGEWARD_STATE"
}
trap finish EXIT
trap 'warned=yes' USR1
warned=

stageward coordinator --http "$STAGEWARD_ADDRESS" --grpc "$host:$((port + 1))" &
coordinator=$!
until stageward nodes >/dev/null 2>&1; do
    kill -0 $coordinator
    sleep 1
done

# Without --whole, a step's one task on each node would get one CPU.
STAGEWARD_TOKEN=$(cat "$STAGEWARD_STATE/agent-token") srun --no-kill --kill-on-bad-exit=0 --wait=0 --whole --cpu-bind=none \
    stageward worker --coordinator "$host:$((port + 1))" ${SLOTS:+--slots "$SLOTS"} &

# A requeued job needs the same folder again, so the job file has to name its 'output'. A script resumes by itself.
submit=(stageward submit --idempotency-key slurm "$job")
grep -qi '^\W\?script\W*:' "$job" || submit+=(--set resume=true)
id=$("${submit[@]}" --detach)
"${submit[@]}" &
follower=$!
outcome=0
[ -n "$warned" ] || wait $follower || outcome=$?
if [ -n "$warned" ]; then
    stageward stop "$id"
fi
case $(stageward status "$id" | head -n 1) in
    *"): succeeded,"*) exit 0 ;;
    *"): stopped,"*) [ -z "$warned" ] || scontrol requeue "$SLURM_JOB_ID"; exit 75 ;; # It is not finished.
    *) exit $((outcome ? outcome : 1)) ;;
esac
