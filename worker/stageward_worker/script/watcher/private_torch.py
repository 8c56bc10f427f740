"""Every patch that a script's process gets, and every private part of torch or Python that is used in it.

Each has its reason here. The other modules say what is to be noted, and this one knows where torch keeps things. Torch
may change any of them in any release, and they are known to work from 2.11 to 2.16. If one is missing, the watcher
gives up with a warning, and the script runs on. No patch changes a call's arguments, result or error.

Torch is looked up when it is needed, and is never imported: the script has to be the first to do that.
"""

import atexit
import ctypes
import os
import pickle
import runpy
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from stageward_worker.script.watcher.purposes import OpPurpose

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]
"""Takes a function, and returns the one that is to stand in its place."""


def _torch() -> Any:
    return sys.modules["torch"]


def _c10d() -> Any:
    return _torch()._C._distributed_c10d


# How a patch is made.


def _patch(owner: Any, name: str, wrap: Wrap) -> None:
    """Put a wrapper in the place of a function, unseen by pybind and by the compiler."""
    original = getattr(owner, name)
    wrapper = wrap(original)
    # pybind takes a Python method for an override, unless it is called from a function of that very name.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    hide_from_dynamo(wrapper)
    setattr(owner, name, wraps(original)(wrapper))


def hide_from_dynamo(function: Function) -> None:
    """Keep `torch.compile` from compiling a function that is called between two graphs.

    The public `torch.compiler.disable` would import all of the compiler, which takes seconds.
    """
    frames = _torch()._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# Patches of Python.


def after_import(module_name: str, then: Callable[[], None]) -> None:
    """Call `then` once the script has imported a module. Python has no hook for the end of an import."""
    sys.meta_path.insert(0, _AfterImport(module_name, then))


class _AfterImport:
    """A finder that leaves the finding to the others, and wraps the loader of one module until that has run."""

    def __init__(self, module_name: str, then: Callable[[], None]) -> None:
        self._module_name = module_name
        self._then = then
        self._is_asking = False
        """Whether it is asking the others. One of them may do the same, and so ask this one."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._module_name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in sys.meta_path)), None)
        finally:
            self._is_asking = False
        if spec:
            self._wrap_loader(spec.loader)
        return spec

    def _wrap_loader(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            vars(loader).pop("exec_module", None)
            if self in sys.meta_path:  # If not, the module has been found twice, and this is the outer wrapper.
                sys.meta_path.remove(self)
                self._then()

        loader.exec_module = exec_module


def before_each_import(call: Callable[[], None]) -> None:
    """Call this before a top-level module is searched for. The script may change `sys.path`, and change it back."""
    sys.meta_path.insert(0, _BeforeImport(call))


class _BeforeImport:
    """A finder that is asked about every import, and finds nothing."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if path is None:
            self._call()


def patch_environment_changes(wrap: Wrap) -> None:
    """Wrap `os.putenv` and `os.unsetenv`, through which `os.environ` makes every change.

    A warm restart has to know which imports came after a change. An audit hook would tell too, but it would be called
    for every other audited event, such as each `id()`. This patch comes before torch is imported.
    """
    for name in ("putenv", "unsetenv"):
        setattr(os, name, wrap(getattr(os, name)))


def patch_exit(wrap: Wrap) -> None:
    """Wrap `sys.exit`. Neither `atexit` nor `sys.excepthook` is told its code, or where it was called."""
    _patch(sys, "exit", wrap)


def before_abort(last_words: Callable[[], None]) -> None:
    """Call `last_words` before C++ aborts the process for an exception that no thread has caught.

    That is how gloo and NCCL's watchdog fail. No Python code runs after it, so this sets `std::set_terminate`.
    """
    handler_type = ctypes.CFUNCTYPE(None)
    set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
    set_terminate.restype = handler_type
    set_terminate.argtypes = [handler_type]

    def terminate() -> None:
        try:
            last_words()
        finally:
            earlier_handler()

    handler = handler_type(terminate)
    earlier_handler: Any = set_terminate(handler)
    # Python code cannot run after `atexit`. Until then, its argument keeps the handler alive.
    atexit.register(lambda _: set_terminate(earlier_handler), handler)


def patch_weight_loading(wrap: Wrap) -> None:
    """Wrap `Module.load_state_dict`, which tells that a script may not have begun anew. Its hooks are not global."""
    _patch(_torch().nn.Module, "load_state_dict", wrap)


def version_of(tensor: Any) -> int:
    """Return how often a tensor has been changed in place. Nothing else shows that a compiled optimizer has stepped."""
    return int(tensor._version)


# Private parts of Python.

RUNS_MAIN_MODULE = "_run_module_as_main"
"""The outermost function in the stack under `python -m`."""
JOINING_FUNCTIONS = ("_wait_for_tstate_lock", "join", "_shutdown", "result")
"""The functions of `threading` and `concurrent.futures` in which one thread waits for another."""


def run_module_as_main(name: str) -> None:
    """Do just what `python -m` does. The public `runpy.run_module` puts `__main__` back when the module returns."""
    getattr(runpy, RUNS_MAIN_MODULE)(name)


def is_started_by_cpp(thread: threading.Thread) -> bool:
    """Whether `threading` has only made up this object, for a thread that it has not started."""
    return isinstance(thread, threading._DummyThread)


# Patches of torch: the calls of process groups. Flight Recorder has no entry for gloo's sends and receives, and does
# not tell which op a thread waits for. Torch's hooks on ops exist only from 2.15, and do not see a wait.

END_BATCH = "_end_coalescing"
SPLIT_GROUP = "split_group"
_TRANSFERS = ("send", "recv", "recv_anysource")
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "scatter", "barrier", "monitored_barrier"),
    *("gather", "gather_single", "gather_into_tensor", "alltoall", "alltoall_base", "all_to_all_single"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
)
"""Not every release of torch has them all."""


def patch_ops(
    *, transfer: Callable[[str, Function], Function], collective: Callable[[str, Function], Function]
) -> None:
    """Wrap each method of `ProcessGroup` that issues an op. The wrappers are made from a method's name and itself."""
    group = _c10d().ProcessGroup
    for name in _TRANSFERS:
        _patch(group, name, partial(transfer, name))
    for name in _COLLECTIVES:
        if name in group.__dict__:
            _patch(group, name, partial(collective, name))


def patch_batches(*, start: Wrap, end: Wrap) -> None:
    """Wrap the methods around a batch, as of `batch_isend_irecv`. NCCL launches its ops only at the end."""
    _patch(_c10d().ProcessGroup, "_start_coalescing", start)
    _patch(_c10d().ProcessGroup, END_BATCH, end)


def patch_split(wrap: Wrap) -> None:
    """Wrap `ProcessGroup.split_group`. A split waits for all of the parent's members, and is not recorded."""
    _patch(_c10d().ProcessGroup, SPLIT_GROUP, wrap)


def patch_work(*, wait: Wrap, get_future: Wrap) -> None:
    """Wrap the two ways in which a script comes to need an op that it has issued."""
    _patch(_c10d().Work, "wait", wait)
    _patch(_c10d().Work, "get_future", get_future)


def source_rank(work: Any) -> int:
    """Return the sender of a finished receive from any rank. The public `source_rank` warns that it is deprecated."""
    return int(work._source_rank())


# Patches of torch: the life of process groups, for which it has no hooks.


def patch_groups(*, register: Wrap, set_default: Wrap, destroy: Wrap) -> None:
    """Wrap the functions that every new group passes, that set the default group or None, and that destroy groups."""
    distributed = _torch().distributed
    _patch(distributed.distributed_c10d, "_register_process_group", register)
    _patch(distributed.distributed_c10d, "_update_default_pg", set_default)
    # NCCL's shutdown waits for the other ranks before the default group is set to None.
    _patch(distributed.distributed_c10d, "destroy_process_group", destroy)
    distributed.destroy_process_group = distributed.distributed_c10d.destroy_process_group


def patch_group_naming(wrap: Wrap) -> None:
    """Wrap the function that counts and names a new group. A rank passes it even for a group that it is not in."""
    _patch(_torch().distributed.distributed_c10d, "_process_group_name", wrap)


def groups_counted() -> int:
    return int(torchs_groups().group_count)


def patch_store_creation(wrap: Wrap) -> None:
    """Wrap the function that connects a rank to rank 0's store, if this torch has it. Only a warm restart does this.

    A rank that finds the store not yet listening sleeps for about a second, and torch has no setting for that.
    """
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    if hasattr(rendezvous, "_create_c10d_store"):
        rendezvous._create_c10d_store = wrap(rendezvous._create_c10d_store)


# Patches of torch: CUDA graphs. A replay leaves no entry in Flight Recorder, and calls no hook of an optimizer.


def patch_cuda_graphs(*, capture_begin: Wrap, capture_end: Wrap, replay: Wrap) -> None:
    graph = _torch().cuda.CUDAGraph
    _patch(graph, "capture_begin", capture_begin)
    _patch(graph, "capture_end", capture_end)
    _patch(graph, "replay", replay)


# Patches of torch and DeepSpeed: what they do between collectives. A global hook on modules would run for every one of
# them, and break compiled graphs. These patches only explain hangs, so one that does not fit is left out.

OBSERVING_FRAMES = 4
"""How many of the innermost frames are our own or the observed method's when an observer runs, at the least."""


def observe_frameworks(
    *,
    ddp_made: Callable[[Any, Sequence[Any]], None],
    ddp_forward: Callable[[Any], None],
    sharded_forward: Callable[[Any, Callable[[], Any]], None],
    batch: Callable[[], None],
    optimizer_step: Callable[[], None],
) -> None:
    """Have these called, and ignore their errors.

    `ddp_made` gets the wrapper and its parameters. `ddp_forward` gets the reducer, after a forward whose gradients it
    is to reduce. `sharded_forward` gets a module that is about to run, and a way to find the group that it is
    sharded over. `optimizer_step` is not called for the many optimizers that may step within a backward.
    """

    def fsdp2_forward(group: Any, *_: Any) -> None:
        mesh = group.mesh_info
        sharded_forward(
            group.modules[0], lambda: getattr(mesh, "shard_process_group", None) or mesh.replicate_process_group
        )

    def fsdp1_forward(_: Any, handle: Any, *__: Any) -> None:
        if handle:
            sharded_forward(handle._fully_sharded_module, lambda: handle.process_group)

    def zero_forward(_: Any, module: Any) -> None:
        sharded_forward(module, lambda: next(module.parameters()).ds_process_group)

    backward_id = _torch()._C._current_graph_task_id

    def stepped(*_: Any) -> None:
        if backward_id() == -1:
            optimizer_step()

    _observe(_DDP, "DistributedDataParallel._ddp_init_helper", after=lambda *args: ddp_made(*args[:2]))
    _observe("torch.distributed", "Reducer.prepare_for_backward", after=lambda reducer, *_: ddp_forward(reducer))
    _observe(_FSDP2, "FSDPParamGroup.pre_forward", before=fsdp2_forward)
    _observe(f"{_FSDP}._exec_order_utils", "_ExecOrderData.record_pre_forward", before=fsdp1_forward)
    _observe(f"{_ZERO}.parameter_offload", "DeepSpeedZeRoOffload.pre_sub_module_forward_function", before=zero_forward)
    _observe("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", after=lambda _: batch())

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_harmless(stepped))


def _observe(module_name: str, method: str, *, before: Function | None = None, after: Function | None = None) -> None:
    """Have a function called with a method's positional arguments, once the script has imported the module."""
    note_before = _harmless(before) if before else None
    note_after = _harmless(after) if after else None

    def wrap(original: Function) -> Function:
        def observed(*args: Any, **kwargs: Any) -> Any:
            if note_before:
                note_before(*args)
            result = original(*args, **kwargs)
            if note_after:
                note_after(*args)
            return result

        return observed

    def patch() -> None:
        class_name, name = method.split(".")
        with suppress(AttributeError):
            _patch(getattr(sys.modules[module_name], class_name), name, wrap)

    if module_name in sys.modules:
        patch()
    else:
        after_import(module_name, patch)


def _harmless(note: Function) -> Function:
    """Return a function that raises nothing, and does nothing while the compiler traces it."""
    is_compiling = _torch().compiler.is_dynamo_compiling

    def harmless(*args: Any) -> None:
        if not is_compiling():
            try:  # This is several times cheaper than `suppress`.
                note(*args)
            except Exception:
                return

    hide_from_dynamo(harmless)
    return harmless


def patch_coalesced_broadcast(wrap: Wrap) -> None:
    """Wrap the C++ function by which DDP and FSDP broadcast weights and buffers."""
    with suppress(AttributeError):
        _patch(_torch().distributed, "_broadcast_coalesced", wrap)


def gradient_times(ddp: Any) -> list[int]:
    """Return when each parameter's last gradient came. Unlike the reducer's own check, this takes no lock."""
    times: list[int] = ddp.reducer.get_backward_stats()
    return times


# Private parts of torch and DeepSpeed: the code that issues collectives, and the modules that it does so for.

_DDP = "torch.nn.parallel.distributed"
_FSDP = "torch.distributed.fsdp"
_FSDP2 = f"{_FSDP}._fully_shard._fsdp_param_group"
_ZERO = "deepspeed.runtime.zero"
_ENGINE = "deepspeed.runtime.engine"
_WRAPPERS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")

_Subject = tuple[Any, tuple[str, ...]]
"""A module, and those of its parameters that an op leaves out for lack of a gradient."""


class Issuer(NamedTuple):
    """A framework's function, class or package that issues collectives."""

    purpose: OpPurpose
    subject: Callable[[dict[str, Any]], _Subject] | None = None
    """Reads the function's variables."""
    is_fallback: bool = False
    """Whether a function that it calls knows the purpose better."""
    is_final: bool = False
    """Whether its callers tell nothing more. It runs for each layer, so the rest of the stack is not read."""


def _variable(name: str) -> Callable[[dict[str, Any]], _Subject]:
    return lambda variables: (variables[name], ())


def _fsdp1_module(variables: dict[str, Any]) -> _Subject:
    return variables["handle"]._fully_sharded_module, ()


def _fsdp2_module(variables: dict[str, Any]) -> _Subject:
    group = variables["self"]
    reduced = variables.get("fsdp_params_with_grad", group.fsdp_params)
    if len(reduced) == len(group.fsdp_params):
        return group.modules[0], ()
    with_gradient = set(map(id, reduced))
    unused = [each for each in group.fsdp_params if each.sharded_param.requires_grad and id(each) not in with_gradient]
    return group.modules[0], tuple(without_wrappers(None, each._param_fqn or "") for each in unused)


ISSUERS: dict[str, Issuer] = {
    f"{_DDP}:DistributedDataParallel.__init__": Issuer(OpPurpose.SETUP),
    f"{_DDP}:DistributedDataParallel._sync_buffers": Issuer(OpPurpose.DDP_BUFFERS),
    f"{_DDP}:DistributedDataParallel._pre_forward": Issuer(OpPurpose.DDP_BUCKETS, is_fallback=True),
    "torch.distributed.algorithms.ddp_comm_hooks": Issuer(OpPurpose.DDP_GRADIENTS),
    "torch.distributed.algorithms.join": Issuer(OpPurpose.JOIN),
    f"{_FSDP2}:FSDPParamGroup.unshard": Issuer(OpPurpose.GATHER_PARAMETERS, _fsdp2_module, is_final=True),
    f"{_FSDP2}:FSDPParamGroup.post_backward": Issuer(OpPurpose.SHARDED_GRADIENTS, _fsdp2_module, is_final=True),
    f"{_FSDP}._init_utils": Issuer(OpPurpose.SETUP),
    f"{_FSDP}._runtime_utils:_unshard": Issuer(OpPurpose.GATHER_PARAMETERS, _fsdp1_module),
    f"{_FSDP}._exec_order_utils": Issuer(OpPurpose.GATHER_PARAMETERS),
    f"{_FSDP}._runtime_utils:_reduce_grad": Issuer(OpPurpose.SHARDED_GRADIENTS, _fsdp1_module, is_final=True),
    f"{_FSDP}._runtime_utils:_reduce_grad_no_shard": Issuer(OpPurpose.SHARDED_GRADIENTS, _fsdp1_module),
    f"{_FSDP}.fully_sharded_data_parallel:FullyShardedDataParallel.clip_grad_norm_": Issuer(OpPurpose.GRADIENT_NORM),
    f"{_FSDP}.sharded_grad_scaler": Issuer(OpPurpose.GRADIENT_NORM),
    f"{_FSDP}._unshard_param_utils": Issuer(OpPurpose.FULL_STATE),
    f"{_FSDP}._state_dict_utils": Issuer(OpPurpose.FULL_STATE),
    f"{_FSDP}._optim_utils": Issuer(OpPurpose.FULL_STATE),
    "torch.nn.utils.clip_grad": Issuer(OpPurpose.GRADIENT_NORM),
    "torch.distributed._state_dict_utils": Issuer(OpPurpose.FULL_STATE),
    "torch.distributed.checkpoint.state_dict": Issuer(OpPurpose.FULL_STATE),
    "torch.distributed.checkpoint": Issuer(OpPurpose.CHECKPOINT),
    "torch.distributed.tensor": Issuer(OpPurpose.DTENSOR, is_fallback=True),
    "torch.nn.modules._functions:SyncBatchNorm": Issuer(OpPurpose.BATCH_NORM),
    "torch.nn.modules.batchnorm:SyncBatchNorm.forward": Issuer(OpPurpose.BATCH_NORM, _variable("self")),
    "torch.distributed.optim.zero_redundancy_optimizer:ZeroRedundancyOptimizer._sync_params": Issuer(
        OpPurpose.SHARDED_STEP
    ),
    "torch.distributed.optim.zero_redundancy_optimizer:ZeroRedundancyOptimizer.consolidate_state_dict": Issuer(
        OpPurpose.FULL_STATE
    ),
    "deepspeed": Issuer(OpPurpose.OWN, is_fallback=True),  # Never the user's code, wherever it is installed.
    f"{_ENGINE}:DeepSpeedEngine.__init__": Issuer(OpPurpose.SETUP),
    f"{_ENGINE}:DeepSpeedEngine.allreduce_gradients": Issuer(OpPurpose.SHARDED_GRADIENTS),
    f"{_ENGINE}:DeepSpeedEngine.step": Issuer(OpPurpose.SHARDED_STEP),
    f"{_ENGINE}:DeepSpeedEngine.save_checkpoint": Issuer(OpPurpose.CHECKPOINT),
    f"{_ENGINE}:DeepSpeedEngine.load_checkpoint": Issuer(OpPurpose.CHECKPOINT),
    f"{_ENGINE}:DeepSpeedEngine._zero3_consolidated_16bit_state_dict": Issuer(OpPurpose.FULL_STATE),
    f"{_ZERO}.partition_parameters:GatheredParameters": Issuer(OpPurpose.FULL_STATE),
    f"{_ZERO}.partitioned_param_coordinator": Issuer(OpPurpose.GATHER_PARAMETERS),
    f"{_ZERO}.partitioned_param_coordinator:PartitionedParameterCoordinator.fetch_sub_module": Issuer(
        OpPurpose.GATHER_PARAMETERS, _variable("current_submodule"), is_final=True
    ),
    f"{_ZERO}.stage3": Issuer(OpPurpose.SHARDED_GRADIENTS, is_fallback=True),
    f"{_ZERO}.stage_1_and_2": Issuer(OpPurpose.SHARDED_GRADIENTS, is_fallback=True),
}
"""By `package` or `module:qualified name`. The longest that fits holds."""


def issuer_of(frame: FrameType) -> Issuer | None:
    module = str(frame.f_globals.get("__name__"))
    name = frame.f_code.co_qualname
    keys = [f"{module}:{name}", f"{module}:{name.partition('.')[0]}"]
    while module:
        keys.append(module)
        module = module.rpartition(".")[0]
    return next((ISSUERS[key] for key in keys if key in ISSUERS), None)


def outermost_running_module(frame: FrameType | None) -> Any:
    """Return the outermost module that is being called in a stack, if any is."""
    code = _torch().nn.Module._call_impl.__code__
    outermost = None
    while frame:
        if frame.f_code is code:
            outermost = frame
        frame = frame.f_back
    return outermost.f_locals["self"] if outermost else None


def without_wrappers(model: Any, path: str) -> str:
    """Return a path within a model as it was before DDP, FSDP, DeepSpeed, checkpointing or the compiler wrapped it."""
    parts = [part for part in path.split(".") if part not in _WRAPPERS]
    kinds = {kind.__module__ for kind in type(getattr(model, "_orig_mod", model)).__mro__}
    if parts[:1] == ["module"] and not kinds.isdisjoint((_DDP, _ENGINE)):
        del parts[0]
    return ".".join(parts)


# Private parts of torch: what it knows about a group.

NEW_GROUP_FUNCTION = "_new_process_group_helper"
"""The function of torch's in which a new group waits for its members."""


def group_being_made(frame: FrameType) -> tuple[str, tuple[int, ...]]:
    """Return the name and the members from a frame of that function. Torch keeps them nowhere else until it returns."""
    return frame.f_locals["group_name"], tuple(frame.f_locals["global_ranks_in_group"])


def torchs_groups() -> Any:
    """Return torch's table of groups, with `default_pg` and `pg_group_ranks`.

    The public `get_process_group_ranks` raises for a group that is still being made, or has been destroyed.
    """
    return _torch().distributed.distributed_c10d._world


def cuda_backend(process_group: Any) -> Any:
    """Return the back end for a group's CUDA tensors. The public `get_backend` calls both kinds of NCCL `nccl`."""
    return process_group._get_backend(_torch().device("cuda"))


def collectives_issued(backend: Any) -> int:
    """Return a back end's count of collectives. It can be read while the GPU's driver blocks Flight Recorder."""
    return int(backend._get_sequence_number_for_group())


def time_outs(process_group: Any) -> list[timedelta]:
    """Return the time-out of each of a group's back ends. Torch has a public way to set them, but none to read them."""
    return [process_group._get_backend(device).options._timeout for device in process_group._device_types]


# Private parts of torch: CUDA.


class CudaQueries(NamedTuple):
    """The functions behind `torch.cuda`'s own, which are called around each op, and so have to be quick."""

    is_capturing: Callable[[], bool]
    current_stream: Callable[[int], int]
    """Returns the driver's handle of a device's current stream."""


def cuda_queries() -> CudaQueries:
    """Return them, or raise `AttributeError` for a torch without CUDA."""
    bindings = _torch()._C
    return CudaQueries(bindings._cuda_isCurrentStreamCapturing, bindings._cuda_getCurrentRawStream)


def may_have_started_cuda_before_fork() -> bool:
    """Whether this process could not use a GPU. Only a private function tells, and without it the answer is yes."""
    is_in_bad_fork = getattr(_torch().cuda, "_is_in_bad_fork", None)
    return is_in_bad_fork is None or bool(is_in_bad_fork())


# Private parts of torch: Flight Recorder, which alone sees the ops that C++ code issues. It has no public reader.

JsonDump = Callable[[bool], bytes]
"""Returns a recorder's status as JSON, and its entries too if it is passed True."""


def gloo_dump() -> JsonDump:
    dump = _c10d()._dump_fr_trace_json
    return lambda with_entries: dump(with_entries, False)


def first_nccl_dump() -> JsonDump | None:
    """Return the dump of `ProcessGroupNCCL`, if this torch has that."""
    dump = getattr(_c10d(), "_dump_nccl_trace_json", None)
    if dump is None:
        return None
    return lambda with_entries: dump(with_entries, False)


def hooked_dump(backend: str) -> JsonDump | None:
    """Return the dump of a back end that is recorded through hooks, if this torch does that. It does from 2.15."""
    c10d = _c10d()
    if not hasattr(c10d, "FlightRecorderHook"):
        return None
    return lambda with_entries: c10d._dump_fr_trace_json(with_entries, False, backend)


class _CppString(ctypes.Structure):
    """A `std::string` that is too long to be stored within itself."""

    _fields_ = (("start", ctypes.c_void_p), ("size", ctypes.c_size_t), ("rest", ctypes.c_size_t * 2))


def first_nccl_entries_without_the_gil() -> Callable[[], list[dict[str, Any]]]:
    """Return a function that reads the entries of `ProcessGroupNCCL`, by calling `c10d::dump_nccl_trace` itself.

    The dump queries CUDA events, which may block. Torch's binding keeps the GIL meanwhile, and would stop the script.
    """
    library = ctypes.CDLL(_torch()._C.__file__)
    dump_nccl_trace = library["_ZN4c10d15dump_nccl_traceB5cxx11Ebbb"]
    dump_nccl_trace.restype = _CppString
    dump_nccl_trace.argtypes = [ctypes.c_bool] * 3  # With entries, with stacks, only active ones.
    delete = library["_ZdlPv"]
    delete.restype = None
    delete.argtypes = [ctypes.c_void_p]

    def read_entries() -> list[dict[str, Any]]:
        result = dump_nccl_trace(True, False, False)
        pickled = ctypes.string_at(result.start, result.size)
        delete(result.start)
        return list(pickle.loads(pickled).get("entries", []))

    return read_entries
