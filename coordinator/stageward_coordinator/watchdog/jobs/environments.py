"""The environment variables that torchrun would set for each rank."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence

from stageward_coordinator.watchdog.jobs.recoveries import RecoveryPolicy
from stageward_coordinator.watchdog.jobs.stored import PlacedRank


def rank_environments(
    job_id: str, ranks: Sequence[PlacedRank], sharing_gpus: Container[int], policy: RecoveryPolicy, restarts: int
) -> Iterator[dict[str, str]]:
    """Yield each rank's variables. The address of rank 0 is not among them, as it comes with each order."""
    ranks_on_node = Counter(placed.node for placed in ranks)
    node_ranks = {name: number for number, name in enumerate(ranks_on_node)}
    next_local_rank = Counter[str]()
    max_restarts = restarts + policy.limit_in_a_row if policy.limit is None else policy.limit
    for rank, placed in enumerate(ranks):
        values = {
            "RANK": rank,
            "ROLE_RANK": rank,
            "WORLD_SIZE": len(ranks),
            "ROLE_WORLD_SIZE": len(ranks),
            "LOCAL_RANK": next_local_rank[placed.node],
            "LOCAL_WORLD_SIZE": ranks_on_node[placed.node],
            "GROUP_RANK": node_ranks[placed.node],
            "GROUP_WORLD_SIZE": len(ranks_on_node),
            "OMP_NUM_THREADS": placed.threads,
            "TORCHELASTIC_RUN_ID": job_id,
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "TORCHELASTIC_MAX_RESTARTS": max_restarts,
        }
        next_local_rank[placed.node] += 1
        if rank in sharing_gpus:
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            values["NCCL_HOSTID"] = placed.process
        yield {name: str(value) for name, value in values.items()}
