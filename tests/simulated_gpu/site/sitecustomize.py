"""Python imports this at start-up. With its folder on PYTHONPATH, any process that imports torch gets the GPU."""

import importlib.util
import sys

_AFTER = {
    "torch": "simulated_cuda",
    "cuda.bindings.driver": "simulated_bindings",
    "nccl.core.communicator": "simulated_nccl",
}


class ImportHook:
    """Imports each of our modules right after the one that it changes, and so costs other processes nothing."""

    def find_spec(self, name, path=None, target=None):
        if name not in _AFTER:
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        load = spec.loader.exec_module

        def load_both(module):
            load(module)
            importlib.import_module(_AFTER[name])

        spec.loader.exec_module = load_both
        return spec


sys.meta_path.insert(0, ImportHook())
