"""Prints the table of docs/performance.md. Name groups to run only those."""

import argparse
import os
import platform
import subprocess
import sys

import jax

GROUPS = {
    "kernel": "resets",
    "shapes": "resets",
    "trees": "resets",
    "small": "resets",
    "methods": "methods",
    "agent": "agent",
    "transformer": "transformer",
    "tools": "tools",
    "between": "steps",
    "others": "steps",
    "callback": "against_keras",
    "epochs": "against_keras",
    "command": "command",
}

ON_ACCELERATORS = ["kernel", "shapes", "methods", "agent", "transformer", "epochs"]  # All would take too long.

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # This process must leave a GPU's memory to the groups.
device = jax.devices()[0]
os.environ["KERAS_BACKEND"] = "tensorflow" if device.platform == "cpu" else "jax"

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
groups = parser.parse_args().groups or (list(GROUPS) if device.platform == "cpu" else ON_ACCELERATORS)
if unknown := set(groups) - set(GROUPS):
    parser.error(f"no group is called {', '.join(unknown)}")

print(f"{device.device_kind}, {os.cpu_count()} cores, Python {platform.python_version()}, JAX {jax.__version__}\n")
print("| Work | Peer | Ours | Peer's | Ratio | Note |\n|---|---|---|---|---|---|", flush=True)
failed = []
for group in groups:
    # In a new process, so that no group inherits another's memory or compiled programs.
    code = f"from benchmarks.{GROUPS[group]} import {group}\nfor row in {group}(): row.show()"
    if subprocess.run([sys.executable, "-u", "-c", code]).returncode:
        failed.append(group)
sys.exit(f"These groups failed: {', '.join(failed)}." if failed else 0)
