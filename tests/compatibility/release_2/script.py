"""A script that fails in its first attempt if it is asked to. It imports no torch, so it starts at once."""

import os
import sys

if "--fail-once" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise RuntimeError("The first attempt fails.")
print("The script has run.")
