"""What torchrun would give a script's rank: its arguments, and the variables beyond the coordinator's."""

import os
from string import Template

from stageward.addresses import Address
from stageward.spec.script_job import Script, ScriptJob
from stageward_proto import control_pb2 as pb


def shared_environment(job: ScriptJob) -> dict[str, str]:
    """Those that are the same for all ranks and attempts, and that libraries may read as they are imported."""
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} | (
        {"OMP_NUM_THREADS": "1"} if job.script.ranks_per_node > 1 else {}
    )
    return {name: value for name, value in defaults.items() if name not in os.environ} | job.env


def launched_command(script: Script, local_rank: str) -> list[str]:
    """As torchrun does, put the rank's number for `${local_rank}` in the arguments, and `$` for `$$`."""
    first, *arguments = script.command
    return [first, *(Template(word).safe_substitute(local_rank=local_rank) for word in arguments)]


def script_environment(assignment: pb.Assignment, job: ScriptJob, script: Script, gpus: int) -> dict[str, str]:
    """With `gpus`, the rank sees only those of its job's slots, so that `LOCAL_RANK` is the index of its own."""
    master = Address.parse(assignment.order.rendezvous)
    variables = {name: value for name, value in assignment.environment.items() if name != "OMP_NUM_THREADS"} | {
        "MASTER_ADDR": master.host,
        "MASTER_PORT": str(master.port),
        "ROLE_NAME": script.role,
        "TORCHELASTIC_RUN_ID": script.run_id or assignment.job,
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(visible[s % gpus] for s in assignment.local_slots))
    return variables | shared_environment(job)
