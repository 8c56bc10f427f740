"""Says what a framework's collective is for, and what usually cures a hang in it."""

import os
from collections.abc import Iterable

from stageward.wording import first_few
from stageward_coordinator.script.journals import JournalEvent
from stageward_proto import control_pb2 as pb

_TITLES: dict[int, str] = {
    pb.Origin.SETUP: "the check and broadcast of the model as it is wrapped",
    pb.Origin.DDP_BUFFERS: "DDP's broadcast of the buffers at a forward",
    pb.Origin.DDP_BUCKETS: "DDP's agreement on its buckets at the second forward",
    pb.Origin.DDP_GRADIENTS: "DDP's reduction of the gradients",
    pb.Origin.JOIN: "the stand-in of join() for a rank without batches",
    pb.Origin.GATHER_PARAMETERS: "the gathering of the sharded parameters",
    pb.Origin.SHARDED_GRADIENTS: "the reduction of the sharded gradients",
    pb.Origin.GRADIENT_NORM: "the norm or overflow check of the sharded gradients",
    pb.Origin.SHARDED_STEP: "the step of the sharded optimizer",
    pb.Origin.FULL_STATE: "the gathering of a full state dict",
    pb.Origin.CHECKPOINT: "the saving or loading of a distributed checkpoint",
    pb.Origin.DTENSOR: "the redistribution of a DTensor",
    pb.Origin.BATCH_NORM: "SyncBatchNorm's exchange of the statistics",
    pb.Origin.SHARDED_FORWARD: "the forward",
}
_SHARDED_FORWARD = (
    "A sharded model gathers its parameters from all ranks, so every rank has to run the same modules equally often, "
    "in evaluation too. For generate(), pass synced_gpus=True."
)
_CURES: dict[int, str] = {
    pb.Origin.SETUP: "Every rank has to wrap the same model, with the same parameters and buffers, at the same point.",
    pb.Origin.FULL_STATE: "Gathering a state dict needs every rank. Call it on all of them, and put only the writing "
    "of the file under `if rank == 0`.",
    pb.Origin.CHECKPOINT: "Every rank has to save or load a distributed checkpoint, in the same step. Take the call "
    "out of `if rank == 0`, and decide when to save by the step and not by a rank's own clock or loss.",
    pb.Origin.JOIN: "join() stands in only for DDP's own collectives. Move the script's own out of its block.",
    pb.Origin.GRADIENT_NORM: "The norm of sharded gradients needs every rank. Clip on all of them, in the same steps.",
    pb.Origin.DTENSOR: "full_tensor(), redistribute() and many operations on a DTensor need every rank of its mesh. "
    "Run them on all ranks, and use the result on one.",
    pb.Origin.DDP_BUFFERS: "A forward through DDP needs every rank. To evaluate on one rank only, call model.module "
    "in place of the wrapper, or wrap it with broadcast_buffers=False.",
    pb.Origin.DDP_BUCKETS: "A forward through DDP needs every rank. To evaluate on one rank only, call model.module "
    "in place of the wrapper, under torch.no_grad().",
    pb.Origin.BATCH_NORM: "In training mode, SyncBatchNorm needs every rank in every forward. Run the layer on all "
    "ranks, or call model.eval() before one rank runs it alone.",
    pb.Origin.SHARDED_STEP: "A sharded optimizer has to step on all ranks together. Agree on skipping a step first, "
    "with an all_reduce of a flag.",
    pb.Origin.SHARDED_FORWARD: _SHARDED_FORWARD,
    pb.Origin.GATHER_PARAMETERS: _SHARDED_FORWARD,
    pb.Origin.SHARDED_GRADIENTS: "Every rank has to run each backward, and get gradients for the same parameters. Add "
    "0 times the output of an unused branch to the loss, and agree on skipping a batch with an all_reduce of a flag.",
    pb.Origin.DDP_GRADIENTS: "Under DDP, every rank has to run each backward, with no_sync() in the same places. "
    "Agree on skipping a batch with an all_reduce of a flag.",
}
"""Those that a script seldom comes to are first. The others mostly just wait for a rank that has strayed into one."""

OF_DDP = (pb.Origin.DDP_BUFFERS, pb.Origin.DDP_BUCKETS, pb.Origin.DDP_GRADIENTS, pb.Origin.BATCH_NORM)
OF_SHARDING = (pb.Origin.SHARDED_FORWARD, pb.Origin.GATHER_PARAMETERS, pb.Origin.SHARDED_GRADIENTS)
OF_GRADIENTS = (pb.Origin.DDP_GRADIENTS, pb.Origin.SHARDED_GRADIENTS)

UNUSED_PARAMETERS = (
    "Pass find_unused_parameters=True to DistributedDataParallel (ddp_find_unused_parameters=True in a Trainer, "
    "DistributedDataParallelKwargs in Accelerate, strategy='ddp_find_unused_parameters_true' in Lightning). Or use "
    "those parameters in every step: run the branch on a dummy input, and add 0 times its output to the loss. If no "
    "step uses them, freeze them before you wrap the model."
)
SKIPPED_MODULE = (
    "Every rank has to run every sharded module, in the same order. Call it on an empty or dummy input, and keep its "
    "output in the loss. Or shard only the module that holds the branch, and give each of its parameters a gradient "
    "(with ZeRO-3, deepspeed.utils.set_z3_leaf_modules)."
)
SKIPPED_BATCH = (
    "All ranks have to skip a batch together. Agree on that with an all_reduce of a flag, or train on a dummy batch "
    "in its place, with that loss times 0. A loss that is NaN would stay so, and spoil every rank's gradients."
)
OWN_COLLECTIVE = (
    "Every rank has to call that collective equally often. Take it out of the branch that depends on the rank or on "
    "its data, or first agree on the condition with an all_reduce."
)
UNEVEN_LOOP = (
    "If it is in a loop over uneven data, as in a validation, give all ranks the same number of batches, or sum on "
    "each rank and call it once after the loop."
)


def uneven_batches(purpose: int) -> str:
    cure = "Give all ranks the same number of batches, as DistributedSampler does, or stop all when the first runs out"
    more = "Or put the loop under `with model.join():`." if purpose in OF_DDP else _SHARDED_FORWARD
    return f"{cure}. {more}"


def cure_for(purposes: Iterable[int]) -> str:
    """Return the cure for the most telling of these, or nothing if all are the script's own."""
    present = set(purposes)
    return next((cure for purpose, cure in _CURES.items() if purpose in present), "")


def title_of(event: JournalEvent) -> str:
    """Return what an event is for, such as "the forward of `experts.1`", or nothing for the script's own."""
    title = _TITLES.get(event.purpose, "")
    if event.module and event.purpose != pb.Origin.FULL_STATE:
        title += f" of `{event.module}`"
    elif event.purpose == pb.Origin.SHARDED_FORWARD:
        title += " of the model"
    if event.unused:
        title += f" without {quoted(event.unused)}"
    return title


def deed_of(event: JournalEvent) -> str:
    """Say what a rank did, to follow its name."""
    title = title_of(event)
    if not event.name:
        return f"began {title}"
    return f"called {event.name}{f' for {title}' if title else ''}{at_lines(event)}"


def at_lines(event: JournalEvent) -> str:
    """Return " at train.py:12", with the caller's line if there is one."""
    lines = dict.fromkeys(event.lines)  # A comprehension or a lambda is called from its own line.
    places = [f"{os.path.basename(file)}:{line}" for file, line in lines]
    if not places:
        return ""
    return f" at {places[0]}" + "".join(f" (from {caller})" for caller in places[1:])


def quoted(names: Iterable[str]) -> str:
    return first_few((f"`{name}`" for name in names), 4)
