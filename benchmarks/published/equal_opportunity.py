"""The problem of TensorFlow Constrained Optimization's notebook on Adult, through `alx.frontier`.

A linear model is trained with the hinge loss. The true-positive rates of women, men, Black people and white people must
each be at most 0.05 below the overall one. The features, the batches of 100 and the 40 epochs of Adam at 0.01 are the
notebook's. It picks the best of its 40 checkpoints; here the rate decays along a cosine, and the last model is taken.
The notebook's model has a test error of 0.1435, and breaks the bound by 0.016 on the test set.

The tighter bounds show what it costs to hold 0.05 on the test set. They are fixed here, and all of them are reported.

Run from the repository's root: python -m benchmarks.published.equal_opportunity [--seeds 3]

References:
    Cotter et al., 2019. Optimization with non-differentiable constraints with applications to fairness, recall, churn,
    and other goals. The notebook is Fairness_adult.ipynb, in google-research/tensorflow_constrained_optimization.
"""

import argparse

import numpy as np
import optax

import alx
from examples import adult_data

BOUNDS, BATCH, STEPS = (0.05, 0.03, 0.02, 0.01), 100, 40 * 326
# The upper ends of the buckets of each numeric column. Those of age are its quartiles.
BUCKETS = {0: (28, 37, 48), 4: (8, 9, 11), 10: (1, 4000, 10000), 11: (1, 1800, 1950), 12: (39, 41, 50)}


def load():
    """The training and the test set, as one-hot features, the label, and whether each row is in each of the groups."""
    training, test = adult_data._table("adult.data.gz"), adult_data._table("adult.test.gz")

    def encode(table):
        columns = [table[:, [i]] == np.unique(training[:, i]) for i in adult_data.CATEGORICAL]
        columns += [np.eye(4)[np.searchsorted(ends, table[:, i].astype(int))] for i, ends in BUCKETS.items()]
        sex, race = table[:, [adult_data.SEX]], table[:, [adult_data.RACE]]
        members = np.c_[sex == ["Female", "Male"], race == ["Black", "White"]]
        return np.hstack(columns).astype(np.float32), np.char.startswith(table[:, adult_data.INCOME], ">"), members

    return encode(training), encode(test)


def terms(params, batch):
    features, label, members = batch
    logits = features @ params["weight"] + params["bias"]
    # Everyone else is a third race, which has no bound but counts in the overall rate.
    sex, race = members[:, 1], members[:, 2] + 2 * members[:, 3]
    return optax.hinge_loss(logits, 2.0 * label - 1).mean(), {
        "sex": alx.rates.equal_opportunity(logits, label, sex, overall=True),
        "race": alx.rates.equal_opportunity(logits, label, race, num_groups=3, overall=True),
    }


def measure(params, data):
    """The error, and how far the lowest of the four true-positive rates is below the overall one."""
    features, label, members = data
    predicted = features @ np.asarray(params["weight"]) + float(params["bias"]) > 0
    lowest = min(predicted[label & member].mean() for member in members.T)
    return np.mean(predicted != label), predicted[label].mean() - lowest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    (training, test), adam = load(), optax.adam(optax.cosine_decay_schedule(0.01, STEPS))
    params = {"weight": np.zeros(training[0].shape[1], np.float32), "bias": np.float32(0)}
    sets = [{"sex": alx.at_least(-b, shape=(2,)), "race": alx.at_least(np.array([-1, -b, -b]))} for b in BOUNDS]
    print("| Seed | Bound | Training error | Training gap | Test error | Test gap |")
    for seed in range(args.seeds):
        results = alx.frontier(terms, params, sets, adam, STEPS, training, batch_size=BATCH, key=seed, progress=False)
        for bound, result in zip(BOUNDS, results, strict=True):
            figures = (f"{x:.4f}" for data in (training, test) for x in measure(result.params, data))
            print(f"| {seed} | {bound} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
