"""The Adult example over 20 seeds, with the constraint in three different units.

Run from the repository's root: python -m benchmarks.adult_seeds
"""

import functools

import numpy as np

import alx
from examples import adult, adult_data


def measure_in_units(scale, *args):
    loss, accuracy, values = adult.measure(*args)
    gap = values["gap"]
    return loss, accuracy, {"gap": gap.replace(value=scale * gap.value, surrogate=scale * gap.surrogate)}


def main():
    training, test = adult_data.load()
    print("| Constraint times | Seeds that pass | Worst training gap | Test accuracy | Held-out gap |")
    for scale in (1.0, 1e-3, 1e3):
        duals = {"gap": alx.between(-adult.BOUND * scale, adult.BOUND * scale)}
        measure, rows = functools.partial(measure_in_units, scale), []
        for seed in range(20):
            params = adult.train(training, duals, seed, measure, log=lambda line: None)[0].params
            (_, _, trained), (_, accuracy, held_out) = (
                adult.measure(params, training),
                adult.measure(params, test),
            )
            rows.append((abs(trained["gap"].value), accuracy, held_out["gap"].value))
        gap, accuracy, held_out = np.array(rows).T
        passes = np.sum((gap <= adult.BOUND) & (accuracy >= 0.835))
        ranges = " | ".join(f"{column.min():.4f} to {column.max():.4f}" for column in (accuracy, held_out))
        print(f"| {scale:g} | {passes} of 20 | {gap.max():.5f} | {ranges} |", flush=True)


if __name__ == "__main__":
    main()
