"""Turns pytest-benchmark's JSON into a table of speeds relative to jax.jit, and a plot.

python benchmarks/report.py results.json [plot.svg]
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np


def load(path):
    """For each round of each program: jax.jit's seconds, and how many times as fast each rival was."""
    groups = defaultdict(dict)
    for entry in json.loads(Path(path).read_text())["benchmarks"]:
        info = entry["extra_info"]
        seconds = np.array(entry["stats"]["data"]) / info["calls"]
        group, name = groups[entry["group"]], info["contender"]
        group[name] = seconds if name == "jit" else (info["jit_seconds"] or np.median(group["jit"])) / seconds
    return groups


def rivals(groups):
    return [name for name in next(iter(groups.values())) if name != "jit"]


def speed(group, name):
    return np.median(group[name])


def spread(rounds):
    low, middle, high = np.percentile(rounds, [25, 50, 75])
    return f"±{50 * (high - low) / middle:.0f}%"


def duration(seconds):
    unit, scale = next(
        pair for pair in (("s", 1), ("ms", 1e3), ("µs", 1e6)) if seconds * pair[1] >= 1 or pair[0] == "µs"
    )
    return f"{seconds * scale:.3g} {unit}"


def table(groups):
    names = rivals(groups)
    lines = [f"| Program | jax.jit | {' | '.join(names)} |", "| --- " * (len(names) + 2) + "|"]
    for title, group in groups.items():
        cells = [f"{float(f'{speed(group, name):.3g}'):g}x {spread(group[name])}" for name in names]
        lines.append(f"| {title} | {duration(np.median(group['jit']))} {spread(group['jit'])} | {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(groups, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxtrans"})
    figure, axes = plt.subplots(figsize=(8, 0.35 * len(groups) + 1.5), layout="constrained")
    for name, marker in zip(rivals(groups), "xo+s^"):
        axes.plot([speed(group, name) for group in groups.values()], list(groups), marker, label=name)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set(xscale="log", xlabel="times as fast as jax.jit")
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    results = load(sys.argv[1])
    print(table(results))
    if len(sys.argv) > 2:
        plot(results, sys.argv[2])
