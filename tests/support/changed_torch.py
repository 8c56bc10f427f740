"""Changes the installed torch as a later release might: a private part is renamed, or works differently."""

import ctypes
import gc
import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch._dynamo
import torch.distributed.checkpoint
from torch import nn

_ROOT = Path(__file__).parents[2]  # The harness has it too, but would import Stageward before the changes are made.

_NODES = torch._C._functions


@contextmanager
def renamed(owner, name, *users):
    """Move an attribute of a module or of a class, even of one in C. Torch's functions `users` follow it."""
    members = gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)
    new_name = f"{name}_renamed"

    def move(old, new):
        members[new] = members.pop(old)
        for user in users:
            names = tuple(new if each == old else each for each in user.__code__.co_names)
            user.__code__ = user.__code__.replace(co_names=names)
        if isinstance(owner, type):
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))

    move(name, new_name)
    try:
        yield
    finally:
        move(new_name, name)


@contextmanager
def renamed_in_nodes(name, *users):
    kinds = [kind for kind in (*vars(_NODES).values(), torch._C._FunctionBase) if isinstance(kind, type)]
    with ExitStack() as stack:
        for kind in kinds:
            if name in vars(kind):
                stack.enter_context(renamed(kind, name, *users))
                users = ()
        yield


def _nothing(*_, **__):
    return None


def _data_before_any_property(parameter, name):
    return parameter.detach() if name == "data" else object.__getattribute__(parameter, name)


CHANGES = {
    "trees": lambda: renamed(torch.utils._pytree, "tree_map_only"),
    "versions": lambda: patch.object(torch.Tensor, "_version", 0),
    "data_uses": lambda: patch.object(nn.Parameter, "__getattribute__", _data_before_any_property, create=True),
    "sparse_indices": lambda: renamed(torch._C.TensorBase, "_indices"),
    "gloo_groups": lambda: renamed(torch.distributed.ProcessGroupGloo, "_Options"),
    "rendezvous": lambda: renamed(sys.modules["torch.distributed.rendezvous"], "_rendezvous_handlers"),
    "registries": lambda: patch.object(nn.Module, "register_buffer", _nothing),
    "tensor_hooks": lambda: renamed(
        torch._C.TensorBase, "_post_accumulate_grad_hooks", torch.Tensor.register_post_accumulate_grad_hook
    ),
    "hook_registries": lambda: patch.object(torch.optim.Optimizer, "register_step_pre_hook", _nothing),
    "operator_watches": lambda: patch.multiple(
        torch.utils._python_dispatch.TorchDispatchMode, __enter__=_nothing, __exit__=_nothing
    ),
    "hiding_from_modes": lambda: renamed(torch._C, "DisableTorchFunction"),
    "forward_hooks": lambda: patch.object(nn.Module, "register_forward_pre_hook", _nothing),
    "cheap_hooks": lambda: renamed_in_nodes("_register_hook_dict", torch.Tensor.register_hook),
    "in_place_gradients": lambda: renamed(torch._C, "_will_engine_execute_node"),
    "onednn": lambda: patch.object(torch.ops.mkldnn, "_linear_pointwise", lambda input, *_: input),
    "split_backward": lambda: renamed_in_nodes("_raw_saved_mat1"),
    "function_forwards": lambda: renamed(torch._C, "_is_fwd_grad_enabled"),
    "memory_users": lambda: renamed(torch._C, "_storage_Use_Count"),
    "counted_nodes": lambda: renamed(torch._C._autograd, "_get_sequence_nr"),
    "shared_casts": lambda: renamed_in_nodes("_set_sequence_nr"),
    "many_at_once": lambda: renamed(torch, "_foreach_norm"),
    "compiling": lambda: patch.dict(torch._dynamo.config._config, recompile_limit=None),
    "compiler_backends": lambda: renamed(torch._dynamo, "lookup_backend"),
    "compile_callbacks": lambda: renamed(type(torch._dynamo.callback_handler), "register_end_callback"),
    "fake_tensors": lambda: renamed(torch._subclasses.fake_tensor, "FakeTensorMode"),
    "torchscript": lambda: renamed(torch._C, "_jit_debug_module_iterators"),
    "sleep_kernels": lambda: renamed(torch.cuda, "_sleep"),
}
"""For each `Reliance` of `private_torch`, by its name, a change that it has to notice."""

_SITECUSTOMIZE = """
import importlib.machinery, importlib.util, os, sys
others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    spec.loader.exec_module(shadowed := importlib.util.module_from_spec(spec))

from tests.support.changed_torch import CHANGES
changes = [CHANGES[name]() for name in {names!r}]
for change in changes:
    change.__enter__()
"""


def environment_with(folder, *names):
    """Return variables with which every Python starts with these `CHANGES` made."""
    site = folder / "changed-torch"
    site.mkdir()
    (site / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(names=names))
    folders = [str(site), str(_ROOT), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders)), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
