"""What torchrun would give a script's rank: its command, its environment, its log folder and a rendezvous."""

import os
from dataclasses import dataclass
from pathlib import Path
from string import Template

from stageward.addresses import Address
from stageward.spec.script_job import Script, ScriptJob
from stageward_proto import control_pb2 as pb
from stageward_worker.agent.script.console import Console
from stageward_worker.agent.script.ports import ReservedPort
from stageward_worker.interprocess.entry_points import KEEP_FRAMEWORKS


def shared_environment(job: ScriptJob) -> dict[str, str]:
    """Return the variables that all ranks and attempts have alike, and that libraries may read as they are imported."""
    # With torchrun's 1, torch aborts a failed collective some seconds before it ends the process. The script then runs
    # on with whatever is in the output, and may save that. With 3, torch's own default, the script stays blocked.
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3" if job.device == "cuda" else "1"}
    if job.script.ranks_per_node > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    return {name: value for name, value in defaults.items() if name not in os.environ} | job.env


@dataclass
class RankSetup:
    """How one rank is started on this node."""

    job: ScriptJob
    script: Script
    node: pb.Node
    folder: str
    output: str | None
    console: Console | None = None
    """Set if the job comes from a `stageward launch` on this node."""
    _port: ReservedPort | None = None

    @property
    def is_launched_here(self) -> bool:
        return self.console is not None

    def description(
        self, assignment: pb.Assignment, environment: dict[str, str], earlier_paths: list[list[str]]
    ) -> dict[str, object]:
        """Return what the script's server needs to start the rank. `earlier_paths` are values of its `sys.path`."""
        return {
            "command": self._command(environment["LOCAL_RANK"]),
            "file": self.script.file,
            "is_program": self.script.is_program,
            "folder": self.folder,
            "code_folder": assignment.code_folder,
            "node": self.node.name,
            "environment": environment,
            "paths": earlier_paths,
        }

    def environment(self, assignment: pb.Assignment) -> dict[str, str]:
        master = Address.parse(assignment.order.rendezvous)
        variables = dict(assignment.environment)
        variables.pop("OMP_NUM_THREADS", None)
        variables |= {
            "MASTER_ADDR": master.host,
            "MASTER_PORT": str(master.port),
            "ROLE_NAME": self.script.role,
            "TORCHELASTIC_RUN_ID": self.script.run_id or assignment.job,
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        if self.job.script.keep_state:
            variables[KEEP_FRAMEWORKS] = "1"
        if self.node.gpus and not self.is_launched_here:
            variables["CUDA_VISIBLE_DEVICES"] = self._gpus_of_slots(assignment)
        return variables | shared_environment(self.job)

    def log_folder(self, assignment: pb.Assignment) -> Path | None:
        """Return the folder of the rank's log files, which is laid out as torchrun's is."""
        if not self.output:
            return None
        variables = assignment.environment
        name_parts = [self.script.run_id, assignment.job]
        if self.is_launched_here:
            name_parts.append(variables["GROUP_RANK"])
            rank = variables["LOCAL_RANK"]
        else:  # The nodes may share the folder, so ranks go by their global numbers.
            rank = variables["RANK"]
        run = "_".join(part for part in name_parts if part).replace("/", "_")
        return Path(self.output, run, f"attempt_{variables['TORCHELASTIC_RESTART_COUNT']}", rank)

    def rendezvous(self) -> str:
        """Return the address at which this rank would hold the store. Every call returns the same."""
        if self.script.master_port:
            return str(Address(self.node.address, self.script.master_port))
        self._port = self._port or ReservedPort()
        return str(Address(self.node.address, self._port.number))

    def release_port(self) -> None:
        if self._port:
            self._port.release()

    def _command(self, local_rank: str) -> list[str]:
        """Under `launch`, put the rank's number for `${local_rank}` and `$` for `$$`, as torchrun does."""
        program, *arguments = self.script.command
        if self.is_launched_here:
            arguments = [Template(word).safe_substitute(local_rank=local_rank) for word in arguments]
        return [program, *arguments]

    def _gpus_of_slots(self, assignment: pb.Assignment) -> str:
        """Return only the GPUs of the job's slots, so that `LOCAL_RANK` is the index of each rank's own."""
        all_gpus = ",".join(map(str, range(self.node.gpus)))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")
        of_slots = [visible[slot % self.node.gpus] for slot in assignment.local_slots]
        return ",".join(dict.fromkeys(of_slots))
