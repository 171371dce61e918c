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
    "between": "steps",
    "others": "steps",
    "callback": "against_keras",
    "epochs": "against_keras",
    "command": "command",
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
groups = parser.parse_args().groups or list(GROUPS)
if unknown := set(groups) - set(GROUPS):
    parser.error(f"no group is called {', '.join(unknown)}")

print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, JAX {jax.__version__}\n")
print("| Work | Peer | Ours | Peer's | Ratio | Target | Note |\n|---|---|---|---|---|---|---|", flush=True)
for group in groups:
    # In a new process, so that no group inherits another's memory or compiled programs.
    code = f"from benchmarks.{GROUPS[group]} import {group}\nfor row in {group}(): print(row)"
    subprocess.run([sys.executable, "-u", "-c", code], check=True)
