"""The Adult example over 20 seeds, with the constraint in three different units.

Run from the repository's root: python -m benchmarks.adult_seeds [--seeds 20] [--scales 1 0.001 1000]
"""

import argparse
import functools

import jax
import numpy as np

import alx
from examples import adult, adult_data


def terms_in_units(scale, params, data):
    loss, values = adult.terms(params, data)
    return loss, jax.tree.map(lambda x: scale * x, values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--scales", type=float, nargs="+", default=[1.0, 1e-3, 1e3])
    args = parser.parse_args()
    training, test = adult_data.load()
    print("| Constraint times | Seeds that pass | Worst training gap | Test accuracy | Held-out gap |")
    for scale in args.scales:
        duals = {"gap": alx.between(-adult.BOUND * scale, adult.BOUND * scale)}
        terms, rows = functools.partial(terms_in_units, scale), []
        for seed in range(args.seeds):
            params = adult.model.init(jax.random.key(seed), training.features[:1])
            params = alx.fit(
                terms, params, duals, adult.tx, adult.STEPS, training, batch_size=adult.BATCH, key=seed
            ).params
            trained, held_out = (adult.terms(params, data)[1]["gap"].value for data in (training, test))
            rows.append((abs(trained), adult.accuracy(params, test), held_out))
        gap, accuracy, held_out = np.array(rows).T
        passes = np.sum((gap <= adult.BOUND) & (accuracy >= 0.835))
        ranges = " | ".join(f"{column.min():.4f} to {column.max():.4f}" for column in (accuracy, held_out))
        print(f"| {scale:g} | {passes} of {args.seeds} | {gap.max():.5f} | {ranges} |", flush=True)


if __name__ == "__main__":
    main()
