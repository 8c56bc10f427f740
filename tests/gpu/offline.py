"""Gets the GPU tests onto a machine that has Python 3.12 and torch, and no network. It needs only pip.

python tests/gpu/offline.py gather [PACKAGE...]    # With a network: fills wheels/
python tests/gpu/offline.py install                # With the GPU: makes .venv-gpu
"""

import re
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS, ENVIRONMENT = ROOT / "wheels", ROOT / ".venv-gpu"
MODEL = WHEELS / "distilgpt2"

_PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
_PLATFORMS = ["manylinux1_x86_64", "manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]


def requirements():
    """By name. Torch is left out, because the machine's own build is the one to test."""
    project = _PYPROJECT["project"]
    testing = ["pytest", "pytest-timeout", "pytest-xdist"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["huggingface"], *testing]
    return {name: line for line in listed if (name := re.match(r"[\w-]+", line)[0].lower()) != "torch"}


def gather(packages):
    """With `packages`, the folder stays small: it gets only those, and the demo's model without its weights."""
    from huggingface_hub import snapshot_download

    known = requirements()
    wanted = [known.get(name.lower(), name) for name in packages] or list(known.values())
    wanted += [*_PYPROJECT["build-system"]["requires"], "editables"]  # To install the checkout itself.
    target = ["--python-version=3.12", "--only-binary=:all:", *(f"--platform={name}" for name in _PLATFORMS)]
    shutil.rmtree(WHEELS, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "pip", "download", "-qq", "--dest", WHEELS, *target, *wanted], check=True)
    files = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", *([] if packages else ["model.safetensors"])]
    snapshot_download("distilbert/distilgpt2", local_dir=MODEL, allow_patterns=files)


def install():
    """The new environment sees the packages of this Python, even if that is itself in one, and changes none of them."""
    venv.create(ENVIRONMENT, clear=True, symlinks=True)
    borrowed = [f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages()]
    (next(ENVIRONMENT.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(borrowed))
    source = ["--no-index", "--find-links", WHEELS] if WHEELS.exists() else []
    pip = [ENVIRONMENT / "bin/python", "-m", "pip", "install", "-qq", "--no-compile"]
    subprocess.run([*pip, *source, "--editable", ROOT, *requirements().values()], check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["gather", *packages]:
            gather(packages)
        case ["install"]:
            install()
        case _:
            sys.exit(__doc__)
