"""Python imports this at start-up. With its folder on PYTHONPATH, any process that imports torch gets the GPU."""

import importlib.util
import sys


class ImportHook:
    """Imports `simulated_torch` right after torch, and so costs other processes nothing."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        load = spec.loader.exec_module

        def load_both(module):
            load(module)
            importlib.import_module("simulated_torch")

        spec.loader.exec_module = load_both
        return spec


sys.meta_path.insert(0, ImportHook())
