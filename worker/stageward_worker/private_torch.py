"""The private parts of torch that ranks use, and their patches of it, each with its reason and a trial.

Torch may change these in any release. A rank calls `try_all` before it loads the workload. A job is refused if an
essential part fails its trial. Any other part is used only where its `Reliance` holds, and the job gets a warning that
says what is off.

Names are looked up when they are used, so that this module can be imported whatever is missing.
"""

import inspect
import sys
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from stageward_worker.reliance import Reliance, Trial

_torch: Any = torch

ESSENTIAL: list[Reliance] = []
"""Those that a job's result rests on."""
OPTIONAL: list[Reliance] = []
"""Those that serve only a speed-up or a monitor."""


def try_all() -> None:
    """Raise `BadInput` if an essential part fails. This runs autograd, which a process that forks ranks must not."""
    for reliance in ESSENTIAL:
        reliance.require()
    for reliance in OPTIONAL:
        reliance.try_out()


def warnings_about_torch() -> list[str]:
    """Return a warning for each optional part that has failed its trial."""
    return [reliance.complaint() for reliance in OPTIONAL if not reliance.holds]


def _trial(kind: list[Reliance] | None, parts: str, consequence: str) -> Callable[[Trial], Reliance]:
    """Turn a trial into a `Reliance` of that kind. One of no kind is tried only by the code that needs it."""

    def register(trial: Trial) -> Reliance:
        reliance = Reliance(parts, consequence, trial)
        if kind is not None:
            kind.append(reliance)
        return reliance

    return register


def _weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.ones(shape, dtype=torch.float64))


# Nested values. Layers pass on any class that has been registered with torch, as Hugging Face's outputs are.


def tree_leaves(tree: Any) -> list[Any]:
    return _torch.utils._pytree.tree_leaves(tree)  # type: ignore[no-any-return]


def tree_flatten(tree: Any) -> tuple[list[Any], Any]:
    return _torch.utils._pytree.tree_flatten(tree)  # type: ignore[no-any-return]


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    return _torch.utils._pytree.tree_map(function, tree, *others)


def tree_map_only(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    return _torch.utils._pytree.tree_map_only(kind, function, tree)


@_trial(ESSENTIAL, "torch.utils._pytree", "it cannot find the tensors that layers pass on")
def trees() -> bool:
    tree = {"a": (1, ["b"])}
    is_read = tree_leaves(tree) == tree_flatten(tree)[0] == [1, "b"]
    return is_read and tree_map(str, tree) == tree_map_only(int, str, tree) == {"a": ("1", ["b"])}


# A tensor's version, which tells of a change in place without a look at the values.


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


@_trial(ESSENTIAL, "Tensor._version", "it cannot tell when a layer changes a tensor in place")
def versions() -> bool:
    tensor = torch.zeros(2)
    first = version_of(tensor)
    tensor.neg()
    second = version_of(tensor)
    tensor.detach()[:1].neg_()
    return first == second != version_of(tensor)


# A parameter's `.data`, through which a layer can write without raising the version. A layer may first do so in any
# step, and torch has no hook for it. A function mode would see it, but slows every operator. Checksums of the weights
# would cost a pass over them in each step, and come too late for a shared cast. So `nn.Parameter` has a property of
# ours, but only while a step's or an evaluation's ops run.

_TORCHS_DATA: Any = inspect.getattr_static(torch.Tensor, "data")
_data_watchers: dict[object, Callable[[nn.Parameter], None]] = {}
"""What `noting_data_uses` has been given. There are several if a thread has been left stuck in an op."""
_data_watchers_lock = threading.Lock()


def data_of(parameter: nn.Parameter) -> torch.Tensor:
    """Return `parameter.data` for Stageward's own use, which `noting_data_uses` does not count."""
    return _TORCHS_DATA.__get__(parameter)  # type: ignore[no-any-return]


@contextmanager
def noting_data_uses(note: Callable[[nn.Parameter], None]) -> Iterator[None]:
    """Within this, call `note` with each parameter whose `.data` is about to be read or set."""
    key = object()
    with _data_watchers_lock:
        _data_watchers[key] = note
        nn.Parameter.data = property(_get_data, _set_data)  # type: ignore[assignment]
    try:
        yield
    finally:
        with _data_watchers_lock:
            del _data_watchers[key]
            if not _data_watchers:
                del nn.Parameter.data


def _get_data(parameter: nn.Parameter) -> torch.Tensor:
    reader = sys._getframe(1).f_globals.get("__name__")
    if reader != "torch._functorch._aot_autograd.runtime_wrappers":  # In a graph's first run, it looks for aliases.
        _note_data_use(parameter)
    return data_of(parameter)


def _set_data(parameter: nn.Parameter, value: torch.Tensor) -> None:
    _note_data_use(parameter)
    _TORCHS_DATA.__set__(parameter, value)


def _note_data_use(parameter: nn.Parameter) -> None:
    for note in list(_data_watchers.values()):
        note(parameter)


@_trial(ESSENTIAL, "a property for Parameter.data", "it cannot tell when a layer changes a weight through .data")
def data_uses() -> bool:
    used = _weight(1)
    unused = _weight(1)
    noted: list[nn.Parameter] = []
    with noting_data_uses(noted.append):
        used.data.add_(data_of(unused))
    return list(map(id, noted)) == [id(used)] and used.item() == 2


# A sparse tensor's indices. The public method first has to coalesce it, for which the host would wait on a GPU.


def raw_indices(sparse: torch.Tensor) -> torch.Tensor:
    return sparse._indices()


def raw_parts(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the dense tensors that hold its indices and its values."""
    return sparse._indices(), sparse._values()


@_trial(ESSENTIAL, "Tensor._indices and _values", "it cannot tell which rows a sparse gradient has")
def sparse_indices() -> bool:
    return [part.tolist() for part in raw_parts(torch.tensor([0.0, 2.0]).to_sparse())] == [[[1]], [2]]


# The hosts' own group. Only gloo's options choose the address that it listens on.


def gloo_options(host: str, timeout: timedelta) -> Any:
    gloo = _torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    options._timeout = timeout
    return options


@_trial(ESSENTIAL, "ProcessGroupGloo._Options", "it cannot connect the ranks")
def gloo_groups() -> bool:
    options = _torch.distributed.ProcessGroupGloo._Options()
    return options._devices == [] and isinstance(options._timeout, timedelta)


def rendezvous_handlers() -> dict[str, Callable[..., Any]]:
    """Return how `init_process_group` meets, by the scheme of its URL. The public way cannot replace one."""
    return import_module("torch.distributed.rendezvous")._rendezvous_handlers  # type: ignore[no-any-return]


@_trial(OPTIONAL, "_rendezvous_handlers", "a workload that makes a process group fails without being told why")
def rendezvous() -> bool:
    return {"env", "tcp"} <= rendezvous_handlers().keys()


# A module's own registries. Unlike the public iterators they list what is None or shared, and a write runs no hook.

CHILDREN = "_modules"
BUFFERS = "_buffers"
PARAMETERS = "_parameters"
UNSAVED_BUFFERS = "_non_persistent_buffers_set"


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


@_trial(ESSENTIAL, "Module._modules, _buffers and _parameters", "it cannot save and restore a layer's state")
def registries() -> bool:
    module = nn.Module()
    buffer = torch.zeros(1)
    module.child = nn.Module()
    module.weight = _weight(1)
    module.register_buffer("buffer", None, persistent=False)
    names = [list(registry(module)) for registry in (own_children, own_buffers, own_parameters)]
    stored = [list(vars(module)[key]) for key in (CHILDREN, BUFFERS, PARAMETERS, UNSAVED_BUFFERS)]
    own_buffers(module)["buffer"] = buffer
    return [*names, ["buffer"]] == stored == [["child"], ["buffer"], ["weight"], ["buffer"]] and module.buffer is buffer


# Hooks. Torch has public ways to add them, and none to list them.

HOOK_REGISTRIES = frozenset(key for key in vars(nn.Module()) if "hook" in key) | {
    f"_optimizer_{event}_{moment}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for moment in ("pre", "post")
}
"""The attributes in which modules and optimizers keep theirs."""
OPTIMIZER_NOTES = ("_opt_called", "_warned_capturable_if_run_uncaptured")
"""Attributes with which torch only decides whether to warn. Under other names they would be saved like any other."""


def gradient_hooks(tensor: Any) -> Mapping[int, Callable[..., Any]]:
    return tensor._backward_hooks or {}


def has_accumulation_hooks(tensor: Any) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def all_gradient_hooks(tensor: Any) -> tuple[object, ...]:
    """Return its hooks of both kinds."""
    if not (tensor._backward_hooks or tensor._post_accumulate_grad_hooks):
        return ()
    return *gradient_hooks(tensor).values(), *(tensor._post_accumulate_grad_hooks or {}).values()


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Whether it has hooks of either kind."""
    return bool(gradient_hooks(tensor)) or has_accumulation_hooks(tensor)


@_trial(ESSENTIAL, "Tensor._backward_hooks and _post_accumulate_grad_hooks", "it cannot see the hooks on gradients")
def tensor_hooks() -> bool:
    weight = _weight(1)
    had_hooks = has_gradient_hooks(weight)
    weight.register_hook(id)
    weight.register_post_accumulate_grad_hook(id)
    return not had_hooks and list(gradient_hooks(weight).values()) == [id] and has_accumulation_hooks(weight)


@_trial(ESSENTIAL, "the registries of modules' and optimizers' hooks", "it cannot save the state of a hook")
def hook_registries() -> bool:
    hook: Any = id
    module = nn.Module()
    optimizer = torch.optim.Optimizer([_weight(1)], {})
    module.register_forward_hook(hook)
    optimizer.register_step_pre_hook(hook)
    optimizer.register_step_post_hook(hook)
    found = [vars(owner).get(key) for owner in (module, optimizer) for key in HOOK_REGISTRIES]
    return sum(hook in each.values() for each in found if isinstance(each, dict)) == 3


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@_trial(OPTIONAL, "Module._forward_hooks", "every generator is seeded before every layer, which takes longer")
def forward_hooks() -> bool:
    hook: Any = id
    modules = [nn.Module() for _ in range(3)]
    plain, before, after = modules
    before.register_forward_pre_hook(hook)
    after.register_forward_hook(hook)
    return [module for module in modules if not has_forward_hooks(module)] == [plain]


def hook_first(tensor: Any, hook: Callable[[torch.Tensor | None], None]) -> None:
    """Add a hook on the gradient of a computed tensor, ahead of those that it has."""
    hooks = tensor._backward_hooks
    if hooks is None and cheap_hooks.holds:  # This is what `register_hook` does, without the costly handle.
        tensor._backward_hooks = OrderedDict({-1: hook})
        tensor.grad_fn._register_hook_dict(tensor)
        return
    earlier = list(hooks or ())
    tensor.register_hook(hook)
    for key in earlier:
        hooks[key] = hooks.pop(key)


@_trial(OPTIONAL, "Node._register_hook_dict", "the search for values that are not finite adds more to each step")
def cheap_hooks() -> bool:
    output = _weight() * 2
    seen: list[object] = []
    hook_first(output, seen.append)
    output.backward()
    return len(seen) == 1


# Modes, which see each call into torch. A dispatch mode is the only way to see the tensors that a backward makes.

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
else:
    DispatchMode = object
    with suppress(ImportError):
        from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode


class OperatorWatch(DispatchMode):
    """While entered, its `__torch_dispatch__` is called in the place of each operator."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch compile within it, as a higher-order operator has to."""
        return True


@_trial(ESSENTIAL, "TorchDispatchMode", "it cannot measure the layers' memory, which the plan rests on")
def operator_watches() -> bool:
    class _Replacing(OperatorWatch):
        """Answers every operator with the same tensor."""

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return answer

    answer = torch.ones(())
    tensor = torch.zeros(())
    with _Replacing():  # type: ignore[no-untyped-call]
        result = tensor.neg()
    return result.item() == 1


def without_function_modes() -> AbstractContextManager[object]:
    """Hide the calls within it from modes, such as one that gives new tensors a device."""
    return _torch._C.DisableTorchFunction()  # type: ignore[no-any-return]


@_trial(ESSENTIAL, "torch._C.DisableTorchFunction", "it cannot keep a model's masks and positions on the host")
def hiding_from_modes() -> bool:
    with torch.device("meta"), without_function_modes():
        return torch.zeros(1).is_cpu


def fake_tensor_mode() -> Any:
    """Return a mode in which new tensors have shapes and no values."""
    return _torch._subclasses.fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


@_trial(None, "FakeTensorMode", "it cannot estimate a model's memory without loading it")
def fake_tensors() -> bool:
    with fake_tensor_mode():
        return is_fake(torch.zeros(1))


# Whole models. A stage runs the model's own code on tensors that have a device and no memory, and leaves no hooks.


def tensor_without_memory(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Return an instance of a subclass whose `__torch_dispatch__` is called for every operator."""
    return _torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def changes_first_argument(operator: Any) -> bool:
    return bool(operator._schema.is_mutable and operator._schema.arguments[0].is_write)


def hooks_by_id(owner: Any) -> list[dict[int, Any]]:
    """Return the dictionaries that hold a module's or a tensor's hooks, by the ids of their handles."""
    if isinstance(owner, nn.Module):
        registries = [vars(owner).get(name) for name in HOOK_REGISTRIES]
    else:
        registries = [owner._backward_hooks, owner._post_accumulate_grad_hooks]
    return [registry for registry in registries if registry and isinstance(registry, dict)]


def remove_hooks_since(owner: Any, first_id: int) -> None:
    """Remove the hooks that were added to a module or a tensor since `RemovableHandle.next_id` had this value."""
    for registry in hooks_by_id(owner):
        for key in [key for key in registry if key >= first_id]:
            del registry[key]


@_trial(None, "_make_wrapper_subclass, _schema or the stack of function modes", "it cannot run a whole model in stages")
def whole_models() -> bool:
    class _Answering(torch.Tensor):
        """Answers every operator with a one."""

        @classmethod
        def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
            return torch.ones(2)

    module = nn.Module()
    remove_hooks_since(module, module.register_forward_hook(print).id)
    with TorchFunctionMode() as mode:
        sees_mode = function_modes()[-1] is mode
    answer = tensor_without_memory(_Answering, [2], torch.float32, torch.device("cpu")).neg()
    has_hooks = any(vars(module).get(name) for name in HOOK_REGISTRIES)
    writes = [changes_first_argument(operator.default) for operator in (torch.ops.aten.neg_, torch.ops.aten.neg)]
    return sees_mode and answer.tolist() == [1, 1] and not has_hooks and writes == [True, False]


# Gradients that are added in place. Those functions have to know what autograd will do, and that nothing watches.


def will_run(node: Node) -> bool | None:
    """Whether the backward under way will run the node. None stands for a leaf whose gradient is to be returned."""
    try:
        return bool(_torch._C._will_engine_execute_node(node))
    except RuntimeError:
        return None


def is_fake(tensor: torch.Tensor) -> bool:
    return type(tensor) is _torch._subclasses.fake_tensor.FakeTensor


def function_modes() -> list[TorchFunctionMode]:
    return _torch.overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


def is_within_transform() -> bool:
    """Whether the caller runs within one of `torch.func`'s, such as `vmap`."""
    return bool(_torch._C._are_functorch_transforms_active())


def outside_of_transforms() -> AbstractContextManager[object]:
    """Leave all of those for a while."""
    if not is_within_transform():
        return nullcontext()
    return _torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()  # type: ignore[no-any-return]


@_trial(
    OPTIONAL,
    "_will_engine_execute_node, _get_current_function_mode_stack, _are_functorch_transforms_active or FakeTensor",
    "the gradients of large weights are not added up in place, which is slower, takes more memory and rounds otherwise",
)
def in_place_gradients() -> bool:
    wanted = _weight()
    other = _weight()
    output: Any = wanted * other
    seen: list[object] = []
    output.register_hook(lambda _: seen.extend(will_run(node) for node, _ in output.grad_fn.next_functions))
    output.backward(inputs=[wanted], retain_graph=True)
    torch.autograd.grad(output, [wanted])
    torch.vmap(lambda row: seen.append(is_within_transform()) or row)(torch.zeros(1))  # type: ignore[func-returns-value]
    with TorchFunctionMode() as mode:
        sees_modes = mode in function_modes()
    return seen == [True, False, None, False, True] and sees_modes and not (is_within_transform() or is_fake(wanted))


def onednn_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The only way to oneDNN's product of plain float32 tensors, which on some processors is twice as fast as MKL's."""
    return _torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")  # type: ignore[no-any-return]


@_trial(OPTIONAL, "mkldnn._linear_pointwise", "large products on an AMD processor are slower, and round otherwise")
def onednn() -> bool:
    if not torch.backends.mkldnn.is_available():
        return True
    matrix = torch.arange(6, dtype=torch.float32).view(2, 3)
    return onednn_linear(matrix, matrix, torch.ones(2, dtype=torch.float32)).tolist() == [[6, 15], [15, 51]]


# The split backward, which runs some nodes twice. That is safe only if no hook unpacks what they have saved.

SEPARABLE_NODES = {
    "AddmmBackward0": "mat1",
    "MmBackward0": "self",
    "BmmBackward0": "self",
    "BaddbmmBackward0": "batch1",
    "ConvolutionBackward0": "input",
}
"""Each of torch's nodes that computes its gradients separately, with the name of one tensor that it saves."""


def function_of(node: Node) -> type:
    """Return the `autograd.Function` that has made the node, or `object` for one of torch's own."""
    return getattr(node, "_forward_cls", object)


def has_unpack_hook(node: Node) -> bool:
    """Whether a hook unpacks what the node has saved. It is one of `SEPARABLE_NODES`, or of an `autograd.Function`."""
    saved = getattr(node, f"_raw_saved_{SEPARABLE_NODES.get(node.name(), 'tensors')}")
    return (saved[-1] if isinstance(saved, tuple) else saved).unpack_hook is not None


@_trial(OPTIONAL, "Node._raw_saved_* and _forward_cls", "no backward is split, and zero-bubble schedules gain nothing")
def split_backward() -> bool:
    class _Saving(torch.autograd.Function):
        """Saves its input."""

        @staticmethod
        def forward(ctx: Any, input: torch.Tensor) -> torch.Tensor:
            ctx.save_for_backward(input)
            return input.clone()

    def outputs() -> list[Any]:
        matrix = _weight(1, 1)
        batch = _weight(1, 1, 1)
        products = [matrix.addmm(matrix, matrix), matrix.mm(matrix), batch.bmm(batch), batch.baddbmm(batch, batch)]
        return [*products, torch.conv1d(batch, batch), _Saving.apply(matrix)]  # type: ignore[no-untyped-call]

    plain = outputs()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        packed = outputs()
    hooked = [has_unpack_hook(output.grad_fn) for output in plain + packed]
    return hooked == [False] * len(plain) + [True] * len(packed) and function_of(plain[-1].grad_fn) is _Saving


# Views of a message that outlive their micro-batch.


def users_of_memory(tensor: torch.Tensor) -> int:
    """Return a count that is one higher for each further tensor that shares this one's memory."""
    storage: Any = tensor.untyped_storage()
    return _torch._C._storage_Use_Count(storage._cdata)  # type: ignore[no-any-return]


@_trial(ESSENTIAL, "_storage_Use_Count", "it cannot tell whether a layer has kept its input")
def memory_users() -> bool:
    tensor = torch.zeros(2)
    alone = users_of_memory(tensor)
    view = tensor.detach()
    shared = users_of_memory(view)
    del view
    return shared == alone + 1 and users_of_memory(tensor) == alone


# The forward of an `autograd.Function`, in which no stage may end. Unlike `no_grad`, it turns forward gradients off.


def is_in_autograd_function() -> bool:
    return not (_torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@_trial(ESSENTIAL, "_is_fwd_grad_enabled", "it cannot tell where a whole model may be cut")
def function_forwards() -> bool:
    class Asking(torch.autograd.Function):
        """Notes the answer from within."""

        @staticmethod
        def forward(context: Any, input: torch.Tensor) -> torch.Tensor:
            answers.append(is_in_autograd_function())
            return input.clone()

    with torch.no_grad():
        answers = [is_in_autograd_function()]
    Asking.apply(_weight())  # type: ignore[no-untyped-call]
    return answers == [False, True]


# The size of a step's graph, which tells at no cost that the workload has taken a new branch.


def nodes_made() -> int:
    """Return how many nodes autograd has made on this thread."""
    return _torch._C._autograd._get_sequence_nr() if counted_nodes.holds else 0


@_trial(OPTIONAL, "_get_sequence_nr", "a new read of shared state is looked for only at fixed steps")
def counted_nodes() -> bool:
    count = _torch._C._autograd._get_sequence_nr
    before = count()
    _weight().exp().sin()
    return bool(count() == before + 2)


# Casts that micro-batches share. Their nodes are old, and so would run last, when no bucket could be summed early.

_FIRST = 2**64 - 2  # Autograd runs the ready node with the highest number. Only accumulation has a higher one.


def run_early(node: Any) -> None:
    node._set_sequence_nr(_FIRST)


def convolution_of(kind: type) -> object:
    """Return the method to which the forward of this class of convolutions hands its weight, or None for another."""
    return getattr(kind, "_conv_forward", None)


@_trial(OPTIONAL, "Node._set_sequence_nr and _conv_forward", "under bf16, weights are cast for each micro-batch")
def shared_casts() -> bool:
    older = _weight() * 2
    newer = _weight() * 2
    order: list[str] = []
    older.register_hook(lambda _: order.append("older"))
    newer.register_hook(lambda _: order.append("newer"))
    run_early(older.grad_fn)
    (older + newer).backward()
    return order == ["older", "newer"] and all(map(convolution_of, (nn.Conv1d, nn.Conv2d, nn.Conv3d)))


# Operators on many tensors at once, which on a GPU take one launch where a loop takes one for each.


def norms_of(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    if many_at_once.holds:
        return list(torch._foreach_norm(list(tensors), 2, dtype=dtype))
    return [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]


def multiply_all(tensors: Sequence[torch.Tensor], factor: float) -> None:
    if many_at_once.holds:
        torch._foreach_mul_(list(tensors), factor)
        return
    for tensor in tensors:
        tensor.mul_(factor)


@_trial(OPTIONAL, "_foreach_norm and _foreach_mul_", "gradients are measured and scaled one by one, which is slower")
def many_at_once() -> bool:
    tensors = [torch.tensor([3.0, 4.0])]
    multiply_all(tensors, 2)
    return [(norm.item(), norm.dtype) for norm in norms_of(tensors, torch.float64)] == [(10, torch.float64)]


# A patch of optimizers. Torch refuses an empty list of parameters, though it takes a group that has none, and a rank
# may have no parameter for one of several optimizers. It needs no trial: where it has no effect, torch raises as usual.


@contextmanager
def allowing_empty_optimizers() -> Iterator[None]:
    """Within this, an optimizer that is built for no parameters gets one empty group."""
    original = _torch.optim.Optimizer.__init__

    def initialize(self: Any, params: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(params, torch.Tensor):  # Torch has an error of its own for that.
            params = list(params) or [{"params": []}]
        original(self, params, *args, **kwargs)

    _torch.optim.Optimizer.__init__ = initialize
    try:
        yield
    finally:
        _torch.optim.Optimizer.__init__ = original


# The compiler.

COMPILER = "torch._dynamo"
"""The module that the first optimizer imports, which takes seconds."""


def limit_compilations(most: int) -> None:
    """Past its limit torch runs a forward uncompiled, so that its bits would depend on the shapes seen before."""
    _torch._dynamo.config.recompile_limit = most


@_trial(OPTIONAL, "torch._dynamo.config.recompile_limit", "'compile: true' has no effect")
def compiling() -> bool:
    return isinstance(_torch._dynamo.config.recompile_limit, int)


def compile_with_inductor(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """Do what `torch.compile` does by default with a graph that it has captured."""
    return _torch._dynamo.lookup_backend("inductor")(graph, examples)  # type: ignore[no-any-return]


def copy_of_captured(captured: Any) -> torch.fx.GraphModule:
    """Return a copy that a back end may give more inputs. Torch's guards need to know where the others come from."""
    graph = torch.fx.Graph()
    copies: dict[Any, Any] = {}
    graph.output(graph.graph_copy(captured.graph, copies))
    for node in captured.graph.find_nodes(op="placeholder"):
        copies[node]._dynamo_source = node._dynamo_source
    module: Any = torch.fx.GraphModule(captured, graph)
    module.meta.update(captured.meta)
    module._param_name_to_source = captured._param_name_to_source
    return module  # type: ignore[no-any-return]


def add_graph_input(graph: torch.fx.Graph, name: str) -> torch.fx.Node:
    """Give such a copy one more input, after its others, that comes from nowhere in the user's code."""
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        node: Any = graph.placeholder(name)
    node._dynamo_source = None
    return node  # type: ignore[no-any-return]


def compilers_fake_mode() -> Any:
    """Return the mode in which a back end has to make the examples of inputs that it adds."""
    return _torch._guards.detect_fake_mode()


@_trial(None, "lookup_backend, detect_fake_mode or _dynamo_source", "compiled layers add no gradients in place")
def compiler_backends() -> bool:
    def with_one_more_input(captured: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        graph = copy_of_captured(captured)
        add_graph_input(graph.graph, "unread")
        graph.recompile()
        with compilers_fake_mode():
            example = torch.ones(1)
        compiled = _torch._dynamo.lookup_backend("aot_eager")(graph, [*examples, example])
        return lambda *inputs: compiled(*inputs, torch.ones(1))

    negated = torch.compile(lambda tensor: tensor.neg(), backend=with_one_more_input, dynamic=False)
    return bool(negated(torch.ones(1)).item() == -1)


def _compile_callback_adders() -> list[Any]:
    handler = _torch._dynamo.callback.callback_handler
    return [handler.register_start_callback, handler.register_end_callback]


def call_around_compiling(begin: Callable[..., None], end: Callable[..., None]) -> None:
    for add, callback in zip(_compile_callback_adders(), (begin, end), strict=True):
        add(callback)


@_trial(OPTIONAL, "torch._dynamo.callback", "compiling is not watched, and counts against timeouts.compute_s")
def compile_callbacks() -> bool:
    """It would take seconds to see them called."""
    return all(map(callable, _compile_callback_adders()))


# The attributes of a TorchScript module, which lie in C++ where Python cannot list them.


def has_script_attributes(module: nn.Module) -> bool:
    return isinstance(module, _torch.jit._script.RecursiveScriptModule)


def script_attribute_names(module: Any) -> Collection[str]:
    """Return them all, with the submodules and the parameters."""
    return [name for name, _ in _torch._C._jit_debug_module_iterators(module._c)["named_attributes"]]


def script_attribute(module: Any, name: str) -> Any:
    return module._c.getattr(name)


def set_script_attribute(module: Any, name: str, value: Any) -> None:
    module._c.setattr(name, value)


@_trial(None, "ScriptModule._c and _jit_debug_module_iterators", "it cannot save the state of a TorchScript module")
def torchscript() -> bool:
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, and 2.16 has no public way into it.
        module = _torch.jit._script.script(nn.Identity())
    set_script_attribute(module, "training", False)
    is_listed = has_script_attributes(module) and "training" in script_attribute_names(module)
    return is_listed and script_attribute(module, "training") is module.training is False


# A kernel that takes a known time, with which `stageward doctor` sees whether a stream moves, and the probe gives the
# host a head start.


def sleep_kernel(cycles: int) -> Callable[[], None]:
    """Return a call that launches it."""
    return partial(_torch.cuda._sleep, cycles)


@_trial(None, "torch.cuda._sleep", "it cannot check how NCCL hangs and aborts")
def sleep_kernels() -> bool:
    return callable(sleep_kernel(0))
