"""Does what the tutorial says, and holds the output against what it shows. Only the installation is left out."""

import os
import re
import shutil
import subprocess
import sysconfig

import pytest

from tests.support.harness import ROOT, wait_until

BLOCK = re.compile(r"(?:Save this as\s+`(?P<file>[^`]+)`:\s+)?```(?P<language>\w+)\n(?P<text>.*?)```", re.DOTALL)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def shows(output, shown):
    """Whether the shown lines are in the output, in their order. `...` is anything, and spacing does not count."""

    def pattern(line):
        return ".*".join(r"\s+".join(map(re.escape, re.split(r"\s+", part))) for part in line.strip().split("..."))

    position = 0
    for line in shown.splitlines():
        if not (found := re.compile(pattern(line)).search(output, position)):
            return False
        position = found.end()
    return True


@pytest.mark.full
@pytest.mark.timeout(600)
@pytest.mark.parametrize("part", [0, 1], ids=["hangs", "a chat model"])
def test_its_commands_print_what_it_shows(daemons, tmp_path, part):
    folder = shutil.copytree(ROOT / "examples", tmp_path / "tutorial", ignore=shutil.ignore_patterns("out"))
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "STAGEWARD_STATE": str(tmp_path / "state")}
    text = (ROOT / "docs/tutorial.md").read_text().split("## 7. ")[part]
    text = text.replace("127.0.0.1:7410", daemons.http).replace("127.0.0.1:7411", daemons.grpc)
    commands_run = 0

    for block in BLOCK.finditer(text):
        if block["file"]:
            (folder / block["file"]).write_text(block["text"])
        for command, shown in COMMAND.findall(block["text"]):
            commands_run += 1
            if command.startswith("export "):
                environment.update([command.removeprefix("export ").split("=")])
            elif command.endswith("# Leave this running."):
                log = daemons.spawn(["bash", "-c", f"exec env {command}"], environment, folder).log
                wait_until(lambda log=log, shown=shown: shows(log.read_text(), shown))
            else:
                result = subprocess.run(
                    ["bash", "-c", f"{{ {command}\n}} 2>&1"],
                    env=environment,
                    cwd=folder,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                assert (result.returncode, shows(result.stdout, shown)) == (0, True), f"$ {command}\n{result.stdout}"
    assert commands_run == text.count("\n$ ")


@pytest.mark.parametrize(
    ("shown", "matches"),
    [("step ... loss 1\n...\ndone", True), ("done\nstep", False), ("step 2", False), ("step ... done", False)],
)
def test_output_that_differs_from_what_is_shown_is_noticed(shown, matches):
    assert shows("step 1  loss 1\nmore\ndone\n", shown) == matches
