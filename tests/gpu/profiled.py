"""A workload that records its third step with PyTorch's profiler."""

import json
import os
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from models import Language


class Profiled(Language):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.step, self.profile = Path(folder), 0, None

    def microbatch(self, step, index):
        self.step = step
        return super().microbatch(step, index)

    def optimizer(self, parameters):
        optimizer = super().optimizer(parameters)
        optimizer.register_step_post_hook(self._between_steps)
        return optimizer

    def _between_steps(self, *_):
        if self.step == 2:
            self.profile = torch.profiler.profile(activities=list(torch.profiler.supported_activities()))
            self.profile.start()
        elif self.step == 3:
            self.profile.stop()
            self.profile.export_chrome_trace(str(self.folder / f"profile-{os.environ['RANK']}.json"))


def kernels(folder, rank):
    """The stream of the layers' kernels, and each NCCL kernel's name and stream, in the order of their launch."""
    events = json.loads((folder / f"profile-{rank}.json").read_text())["traceEvents"]
    launched = sorted((e for e in events if e.get("cat") == "kernel"), key=lambda event: event["args"]["correlation"])
    (compute,) = {event["args"]["stream"] for event in launched if "tanh" in event["name"].lower()}
    return compute, [(event["name"], event["args"]["stream"]) for event in launched if "nccl" in event["name"].lower()]
