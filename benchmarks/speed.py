"""How long a reader waits, and how much memory that takes. docs/measurements.md has the method.

Usage: python benchmarks/speed.py [PART ...]    (default: all)
"""

import importlib.util
import sys

import bisecting
import browsing
import comparing
import growth
import optimizers
import steps
import torch
import waits
import watching

from ampteach.precision.device import describe

PARTS = {
    "moves": growth.many_moves,  # these two first, before a large heap can hide their growth
    "longer": growth.longer_runs,
    "compare": comparing.passes,  # early too: its child processes inherit this one's peak memory
    "emulation": steps.emulation,
    "watch": watching.small_models,
    "backlog": watching.backlog,
    "large": watching.large_models,
    "bisect": bisecting.runs,
    "optimizer": optimizers.steps,
    "widgets": waits.widgets,
    "lessons": waits.lessons,
    "site": browsing.site,
    "help": waits.command_line,
}
ON_ONE_DEVICE = ("lessons", "site", "help")  # a lesson chooses its own
NEEDS = {
    "widgets": "ipywidgets",
    "moves": "ipywidgets",
    "lessons": "nbclient",
    "large": "transformers",
    "site": "playwright",
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    devices = [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]
    for device in devices:
        print(f"{describe(device)} Threads: {torch.get_num_threads()}.")
        print("Each figure is: median (minimum, interquartile range).")
        for name in sys.argv[1:] or PARTS:
            if name in NEEDS and importlib.util.find_spec(NEEDS[name]) is None:
                print(f"\nSkipping {name}, which needs {NEEDS[name]}.")
            elif name not in ON_ONE_DEVICE or device == devices[-1]:
                PARTS[name](device)
