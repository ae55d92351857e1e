"""A linear classifier on Adult under parity and equalised odds, in alx and in five peers. It needs the `peers` extra.

alx makes one model for each bound. A peer makes many, and of those that meet a bound on the training set, the one with
the best training accuracy is chosen. `adult_problem.py` defines the gap and the model.

Run from the repository's root: python -m benchmarks.published.adult [--again alx] [--picture docs/peers.png]
Results are kept in build/peers, and a method is run only where it has none, or if `--again` names it.
"""

import argparse
import importlib
import json
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks import timing
from benchmarks.published.adult_problem import BOUNDS, PROBLEMS, ROUNDING, Candidate, best, load

RESULTS = Path("build/peers")
METHODS = {
    "alx": ("with_alx", "untuned"),
    "ExponentiatedGradient": ("with_fairlearn", "exponentiated_gradient"),
    "ThresholdOptimizer": ("with_fairlearn", "threshold_optimizer"),
    "Cooper": ("with_pytorch", "with_cooper"),
    "ALM": ("with_pytorch", "with_alm"),
    "PBM": ("with_pytorch", "with_pbm"),
}


def run(method, problem, again):
    """The model chosen for each bound, and the CPU seconds of all the method's runs on this problem."""
    path = RESULTS / f"{method}, {problem}.json"
    if again or not path.exists():
        module, name = METHODS[method]
        models = getattr(importlib.import_module(f"benchmarks.published.{module}"), name)
        load()
        start = time.process_time()
        path.write_text(json.dumps([models(problem), time.process_time() - start]))
    candidates, seconds = json.loads(path.read_text())
    models = [Candidate(*figures) for figures in candidates]
    return models if method == "alx" else [best(models, bound) for bound in BOUNDS], seconds


def meets(model, bound):
    return model.gap <= bound + ROUNDING


def print_accuracy(chosen, methods):
    print("\nTest accuracy, %. In brackets, the least gap where the bound was not met.")
    print(f"| | Bound | {' | '.join(methods)} |")
    for problem in PROBLEMS:
        for i, bound in enumerate(BOUNDS):
            models = [chosen[method, problem][i] for method in methods]
            cells = [f"{100 * m.test_accuracy:.2f}" if meets(m, bound) else f"({m.gap:.3f})" for m in models]
            print(f"| {problem} | {bound} | {' | '.join(cells)} |")


def print_times(chosen, totals, methods):
    print("\nCPU seconds\n| | Bounds met | Median run to the chosen model | Range | All runs |")
    for method in methods:
        models = [pair for problem in PROBLEMS for pair in zip(chosen[method, problem], BOUNDS, strict=True)]
        seconds = [model.seconds for model, bound in models if meets(model, bound)]
        spread = f"{np.median(seconds):.2g} | {min(seconds):.2g} to {max(seconds):.2g}"
        print(f"| {method} | {len(seconds)} of {len(models)} | {spread} | {totals[method]:.0f} |")


def draw(chosen, methods, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(2, 3, figsize=(11, 6.5), layout="constrained")
    for ax, problem in zip(axes.flat, PROBLEMS, strict=True):
        for bound in BOUNDS:
            ax.axvline(bound, color="0.8", linewidth=0.8, linestyle=":")
        for i, (method, marker) in enumerate(zip(methods, "os^Dv<", strict=False)):
            points = sorted((model.gap, 100 * model.test_accuracy) for model in chosen[method, problem])
            style = {"color": "black", "zorder": 3} if method == "alx" else {"color": f"C{i - 1}", "linewidth": 1}
            ax.plot(*zip(*points, strict=True), marker=marker, markersize=5, label=method, **style)
        ax.set_title(str(problem).capitalize())
        ax.set(xlim=(-0.002, 0.053), ylim=(82.2, 85.4))
    figure.supxlabel(
        "Gap on the training set. Dotted lines are the bounds. Models that are far worse lie off the axes."
    )
    figure.supylabel("Test accuracy, %")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=len(methods), frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--again", nargs="+", choices=METHODS, default=[])
    parser.add_argument("--picture", help="where to save the picture of accuracy against the gap")
    args = parser.parse_args()
    timing.pin_to_one_core()
    jax.config.update("jax_enable_compilation_cache", False)
    RESULTS.mkdir(parents=True, exist_ok=True)
    chosen, totals = {}, dict.fromkeys(args.methods, 0.0)
    for method in args.methods:
        for problem in PROBLEMS:
            chosen[method, problem], seconds = run(method, problem, method in args.again)
            totals[method] += seconds
    print(timing.hardware())
    print_accuracy(chosen, args.methods)
    print_times(chosen, totals, args.methods)
    if args.picture:
        draw(chosen, args.methods, args.picture)


if __name__ == "__main__":
    main()
