"""Usage: gaps.py TORCH OUT. Fills in what a CUDA build of torch links to and the simulated GPU does not have.

Each such function says that it is missing when it is called. For a library that we write in part, this leaves an
object file of weak functions to be linked with ours. The others, such as cuBLAS, it builds whole.
"""

import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

RUNTIME = "libcudart.so.13"
DRIVER = "libcuda.so.1"
NCCL = "libnccl.so.2"
NVSHMEM = "libnvshmem_host.so.3"

CUPTI_ERROR_NOT_INITIALIZED = 15
CUDNN_VERSION = 99999  # Torch refuses one that is older than the one it was built with.


def output_of(*command):
    return subprocess.check_output(command, text=True)


def library_of(symbol, version):
    """Most symbols carry their library's name as their version."""
    if symbol.startswith("nvshmem"):
        return NVSHMEM
    if version:
        return version
    if symbol.startswith("nccl"):
        return NCCL
    if symbol.startswith("cuFile"):
        return "libcufile.so.0"
    if symbol.startswith("cusparseLt"):
        return "libcusparseLt.so.0"
    return DRIVER if re.match("cu[A-Z]", symbol) else RUNTIME


def needs_of(torch):
    """The names of NVIDIA's libraries that torch needs, each with the functions that it takes from them."""
    binaries = list(torch.glob("torch/lib/*.so"))
    needs = defaultdict(set)
    for library in re.findall(r"\(NEEDED\).*\[(lib(?:cu|nv|nccl).*)\]", output_of("readelf", "-d", *binaries)):
        needs[library] = set()
    undefined = output_of("nm", "--dynamic", "--undefined-only", *binaries)
    for symbol, version in re.findall(r" U ((?:cu|__cuda|nccl|nv)\w+)@?(\S*)", undefined):
        needs[library_of(symbol, version)].add(symbol)
    return needs


def body_of(symbol):
    if symbol.startswith("cupti"):  # The profiler does without it.
        return f"return {CUPTI_ERROR_NOT_INITIALIZED};"
    if symbol == "cudnnGetVersion":
        return f"return {CUDNN_VERSION};"
    return f'sim_unsupported("{symbol}");'


def nccl_version_of(torch):
    """That of the NCCL which pip would install beside this torch, as NCCL writes it."""
    (metadata,) = torch.glob("torch-*.dist-info/METADATA")
    major, minor, patch = re.search(r"nvidia-nccl-cu13==(\d+)\.(\d+)\.(\d+)", metadata.read_text()).groups()
    return int(major) * 10000 + int(minor) * 100 + int(patch)


def main(torch, out):
    for library, symbols in needs_of(torch).items():
        lines = ["_Noreturn void sim_unsupported(const char*);"]
        lines += [f"__attribute__((weak)) long {symbol}(void) {{ {body_of(symbol)} }}" for symbol in sorted(symbols)]
        if library == NCCL:
            lines.append(f"const int sim_nccl_version = {nccl_version_of(torch)};")
        source = out / f"{library}.c"
        source.write_text("\n".join(lines))
        version = out / f"{library}.version"
        version.write_text(f"{'NVSHMEM' if library == NVSHMEM else library} {{ global: *; }};")

        command = ["gcc", "-fPIC", "-fexceptions", source]
        if library in (RUNTIME, DRIVER, NCCL):
            command += ["-c", "-o", out / f"{library}.o"]
        else:
            command += ["-shared", "-o", out / library, out / "libsim_driver.so"]
            command += [f"-Wl,-soname,{library},--version-script={version}"]
        subprocess.check_call(command)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
