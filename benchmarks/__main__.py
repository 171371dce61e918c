"""Prints the table of docs/performance.md. Name groups to run only those."""

import argparse
import importlib
import os
import platform

import jax

GROUPS = {
    "kernel": "resets",
    "shapes": "resets",
    "trees": "resets",
    "small": "resets",
    "between": "steps",
    "callback": "against_keras",
    "epochs": "against_keras",
    "command": "command",
    "check": "check",
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
groups = parser.parse_args().groups or list(GROUPS)
if unknown := set(groups) - set(GROUPS):
    parser.error(f"no group is called {', '.join(unknown)}")

device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
print(f"{device}, Python {platform.python_version()}, JAX {jax.__version__}\n")
print("| Work | Peer | Ours | Peer's | Ratio | Target | Note |\n|---|---|---|---|---|---|---|")
for group in groups:
    for row in getattr(importlib.import_module(f"benchmarks.{GROUPS[group]}"), group)():
        print(f"| {' | '.join(row.cells())} |", flush=True)
