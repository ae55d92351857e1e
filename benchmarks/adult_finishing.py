"""What `finish` costs on Adult, from the last iterate of the example's MLP, and what holds a gap with rare groups.

Run from the repository's root: python -m benchmarks.adult_finishing [JOB ...] [--seeds 20]
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax
from alx.training.landscape import Landscape
from alx.training.search import Search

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


JOBS = {
    "parity": Job(lambda z, d, **options: rates.demographic_parity(z, d.male, **options), 0.02),
    "odds": Job(lambda z, d, **options: rates.equalized_odds(z, d.label, d.male, **options), 0.02),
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

    def values(params, data):
        return job.rate(model.apply(params, data.features), data)

    @jax.jit
    def measure(params, data):
        accuracy = ((model.apply(params, data.features) > 0) == data.label).mean()
        return abs(values(params, data).value).max(), accuracy

    # `alx.finish`, taken apart only so that it compiles once for all the seeds.
    land, rows, on_device = (
        Landscape(runs[0][0], values, runs[0][1], [None], batches=[training]),
        [],
        jax.device_put((training, test)),
    )
    for params, _ in runs:
        land.start, land.passes = params, 0
        finished = land.params(Search(land, lambda line: None).run().move)
        rows.append([*(x for data in on_device for p in (params, finished) for x in measure(p, data)), land.passes])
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--seeds", type=int, default=20)
    args = parser.parse_args()
    training, test = adult_data.load()
    print(
        "| Job, bound | Last iterate | Inside after | Training accuracy lost: median, worst | Test accuracy lost "
        "| Test accuracy | Held-out value | Passes: median, most |"
    )
    for name in args.jobs:
        assess(name, train(JOBS[name], training, args.seeds), training, test)


if __name__ == "__main__":
    main()
