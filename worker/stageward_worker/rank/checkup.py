"""The part of `stageward doctor` that needs torch. It prints one JSON finding on each line."""

import json

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion


def _tell(check: str, status: str, detail: str) -> None:
    print(json.dumps([check, status, detail]), flush=True)


def main() -> None:
    usable = TorchVersion(torch.__version__) >= "2.11" and dist.is_available() and dist.is_gloo_available()
    _tell(
        "torch",
        "ok" if usable else "failed",
        f"{torch.__version__}{'' if usable else '; it takes 2.11 or later, with gloo'}.",
    )
    if not torch.cuda.is_available():
        cause = "it finds none" if torch.version.cuda else "this build of torch has no CUDA"
        _tell("GPUs", "warning", f"Jobs run on the CPU, as {cause}.")
        _tell("NCCL", "warning", "Not checked without a GPU.")
        return
    count = torch.cuda.device_count()
    for index in range(count):
        torch.ones(1, device=f"cuda:{index}").add_(1).item()
    _tell("GPUs", "ok", f"{count} x {torch.cuda.get_device_name()}; a kernel ran on each.")
    try:
        import nccl.core as nccl

        nccl.Communicator.init(1, 0, nccl.get_unique_id()).destroy()
    except Exception as error:
        _tell("NCCL", "failed", f"{type(error).__name__}: {error}")
    else:
        _tell("NCCL", "ok", f"nccl4py {nccl.__version__} made a communicator.")


if __name__ == "__main__":
    main()
