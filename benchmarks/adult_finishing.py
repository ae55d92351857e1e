"""What `finish` costs on Adult, from the last iterate of the example's MLP, and what holds a gap with rare groups.

The job `four-groups` is also compared with post-processing an unconstrained MLP, for which it needs fairlearn.
Run from the repository's root: python -m benchmarks.adult_finishing [JOB ...] [--seeds 3]
"""

import argparse
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax
from scipy import linalg, optimize

import alx
from alx import rates
from examples import adult_data
from examples.adult import BATCH, STEPS, model, tx


class Job(NamedTuple):
    rate: Callable  # Of the logits, the data and the options of a rate.
    bound: float
    balanced: bool = False  # Whether half of each batch is spread evenly over the cells of group and label.


def _opportunity(logits, data, **options):
    return rates.equal_opportunity(logits, data.label, data.group, names=adult_data.GROUPS, **options)


def sex_and_race(data):
    """Four groups: women and men, white or not."""
    return 2 * (data.group >= adult_data.GROUPS.index("White women")) + data.male


JOBS = {
    "parity": Job(lambda z, d, **options: rates.demographic_parity(z, d.male, **options), 0.02),
    "odds": Job(lambda z, d, **options: rates.equalized_odds(z, d.label, d.male, **options), 0.02),
    "four-groups": Job(lambda z, d, **o: rates.equalized_odds(z, d.label, sex_and_race(d), num_groups=4, **o), 0.02),
    "false-positives": Job(lambda z, d, **options: rates.false_positive_rate(z, d.label, **options), 0.01),
    "ten-groups": Job(lambda z, d, **options: rates.demographic_parity(z, d.group, num_groups=10, **options), 0.05),
    "rare": Job(_opportunity, 0.1),
    "rare-balanced": Job(_opportunity, 0.1, balanced=True),
}


def chances(data, balanced):
    """Each row's chance of being drawn."""
    cell = 2 * data.group + data.label
    sizes, uniform = np.bincount(cell), np.full(len(cell), 1 / len(cell))
    return (uniform + 1 / (len(sizes) * sizes[cell])) / 2 if balanced else uniform


def train(job, data, seeds):
    """Each seed's last parameters and duals."""
    chance = chances(data, job.balanced)
    weights = 1 / (len(chance) * chance)

    def terms(params, batch, weights):
        logits = model.apply(params, batch.features)
        loss = (weights * optax.sigmoid_binary_cross_entropy(logits, batch.label.astype(float))).mean()
        return loss, job.rate(logits, batch, weights=weights)

    @jax.jit
    def run(seed, rows, data, weights):
        def step(state, rows):
            params, opt_state, duals = state
            _, grads, duals = alx.value_and_grad(terms)(
                params, duals, *jax.tree.map(lambda x: x[rows], (data, weights))
            )
            updates, opt_state = tx.update(grads, opt_state)
            return (optax.apply_updates(params, updates), opt_state, duals), None

        params = model.init(jax.random.key(seed), data.features[:1])
        duals = alx.between(-job.bound, job.bound, names=terms(params, data, weights)[1].names)
        return jax.lax.scan(step, (params, tx.init(params), duals), rows)[0][::2]

    draws = (np.random.default_rng(seed).choice(len(chance), (STEPS, BATCH), p=chance) for seed in range(seeds))
    return [run(seed, rows, data, weights) for seed, rows in enumerate(draws)]


def assess(name, runs, training, test):
    job = JOBS[name]

    @jax.jit
    def terms(params, data):
        logits = model.apply(params, data.features)
        return optax.sigmoid_binary_cross_entropy(logits, data.label.astype(float)).mean(), job.rate(logits, data)

    @jax.jit
    def measure(params, data):
        accuracy = ((model.apply(params, data.features) > 0) == data.label).mean()
        return abs(terms(params, data)[1].value).max(), accuracy

    rows = []
    for params, duals in runs:
        finished, report = alx.finish(params, terms, duals, batches=[training], progress=False)
        figures = [x for data in (training, test) for p in (params, finished) for x in measure(p, data)]
        rows.append([*figures, report.restoration.passes])
    before, accuracy, after, kept, _, test_accuracy, held_out, test_kept, passes = np.array(rows).T
    cells = [
        f"{name}, {job.bound}",
        f"{before.min():.4f} to {before.max():.4f}, median {np.median(before):.4f}",
        f"{np.sum(after <= np.float32(job.bound))} of {len(runs)}",
        *(f"{np.median(lost):.4f}, {lost.max():.4f}" for lost in (accuracy - kept, test_accuracy - test_kept)),
        f"{test_kept.min():.4f} to {test_kept.max():.4f}",
        f"{held_out.min():.3f} to {held_out.max():.3f}",
        f"{np.median(passes):.0f}, {passes.max():.0f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def post_process(params, training, test):
    """The expected test accuracy of random thresholds for each group: fairlearn's, and the best ones at the bound.

    ThresholdOptimizer allows no gap in equalised odds. So its linear program is also solved here with the gap allowed.
    """
    from fairlearn.postprocessing import ThresholdOptimizer
    from sklearn.linear_model import LogisticRegression

    z, test_z = (np.asarray(model.apply(params, data.features), float)[:, None] for data in (training, test))
    scorer = LogisticRegression().fit(z, training.label)  # It keeps the order of the scores.
    peer = ThresholdOptimizer(estimator=scorer, constraints="equalized_odds", prefit=True)
    peer.fit(z, training.label, sensitive_features=sex_and_race(training))
    draws = [peer.predict(test_z, sensitive_features=sex_and_race(test), random_state=seed) for seed in range(10)]

    def table(scores, data):
        """For each group and threshold: the share of all rows that it gets right, and its two rates."""
        positive, groups = scores > np.quantile(z, np.linspace(0, 1, 400)), sex_and_race(data)
        right = [(positive == data.label[:, None])[groups == g].sum(0) / len(groups) for g in range(4)]
        by_label = [[positive[(groups == g) & (data.label == y)].mean(0) for g in range(4)] for y in (0, 1)]
        return np.ravel(right), [linalg.block_diag(*rows) for rows in by_label]

    right, both_rates = table(z, training)
    gaps = np.array([rate[i] - rate[j] for rate in both_rates for i, j in itertools.permutations(range(4), 2)])
    bounds = np.full(len(gaps), JOBS["four-groups"].bound)
    mixture = optimize.linprog(-right, gaps, bounds, np.kron(np.eye(4), np.ones(400)), np.ones(4)).x
    return np.mean(np.equal(draws, test.label)), table(test_z, test)[0] @ mixture


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    training, test = adult_data.load()
    print(
        "| Job, bound | Last iterate | Inside after | Training accuracy lost: median, worst | Test accuracy lost "
        "| Test accuracy | Held-out value | Passes: median, most |"
    )
    for name in args.jobs:
        assess(name, train(JOBS[name], training, args.seeds), training, test)
    if "four-groups" in args.jobs:
        unconstrained = train(JOBS["parity"]._replace(bound=1.0), training, args.seeds)
        accuracies = np.array([post_process(params, training, test) for params, _ in unconstrained])
        for name, column in zip(
            ("ThresholdOptimizer, gap 0", "The best thresholds, gap 0.02"), accuracies.T, strict=True
        ):
            print(f"| {name} | test accuracy {column.min():.4f} to {column.max():.4f} |")


if __name__ == "__main__":
    main()
