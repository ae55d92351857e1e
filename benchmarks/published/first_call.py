"""The CPU time to a linear classifier under equalised odds, in a fresh process and with no compilation cache.

alx's time includes compiling, training and `finish`. Imports and the loading of the data are left out for all.
Run from the repository's root, with fairlearn installed: python -m benchmarks.published.first_call
"""

import jax

from benchmarks import timing
from benchmarks.published import with_alx, with_fairlearn
from benchmarks.published.adult_problem import Problem

BOUND = 0.02


def main():
    timing.pin_to_one_core()
    jax.config.update("jax_enable_compilation_cache", False)
    problem = Problem("equalised odds", 2)
    models = {
        "alx": with_alx.fit(problem, BOUND),
        "ExponentiatedGradient": with_fairlearn.reduce(problem, BOUND),
        "ThresholdOptimizer": with_fairlearn.threshold(problem),
    }
    print(f"{timing.hardware()}\n| | CPU seconds | alx's time over this | Gap | Test accuracy |")
    for name, model in models.items():
        ratio = models["alx"].seconds / model.seconds
        print(f"| {name} | {model.seconds:.2f} | {ratio:.1f} | {model.gap:.4f} | {model.test_accuracy:.4f} |")


if __name__ == "__main__":
    main()
