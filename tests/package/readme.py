"""Runs the README's first commands and its first program, in an empty folder, as they are written.

The line that installs actfeed is left out, so that the installation at hand is the one tried.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

readme = Path(sys.argv[1]).read_text()
commands, program = (
    re.search(rf"^```{k}\n(.*?)^```", readme, re.M | re.S)[1] for k in ("sh", "python")
)
install, commands = commands.split("\n", 1)
assert install.startswith("pip install"), install
with tempfile.TemporaryDirectory() as folder:
    subprocess.run(["sh", "-ec", commands], cwd=folder, check=True)
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)
losses = [float(line.split()[1]) for line in printed.splitlines()]
last = statistics.mean(losses[-10:])
assert len(losses) == 100
assert last < losses[0] / 2, losses
print(f"ok: the README's example trains, from a loss of {losses[0]:.2f} to {last:.2f}")
