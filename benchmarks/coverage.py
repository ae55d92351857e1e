"""How often a claim made with confidence=0.95 is true, on a population whose rates are known exactly.

Each row is in one of three groups. Its 50 features are standard normal, but for a shift of the first by its group, so a
linear model's positive rate in a group is a normal tail. Run from the repository's root: python -m benchmarks.coverage
"""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
from scipy import stats

import alx
from alx import rates
from alx.training import evaluation

REPEATS, FEATURES, CONFIDENCE = 200, 50, 0.95
SHARES, SHIFTS = np.array([0.6, 0.3, 0.1]), np.array([0.0, 1.0, 0.5])


def sample(random, rows):
    group = random.choice(3, rows, p=SHARES)
    x = random.normal(size=(rows, FEATURES)).astype(np.float32)
    x[:, 0] += SHIFTS[group]
    return x, group


def model(lean, bias):
    """Of unit length, with `lean` on the feature that differs between the groups."""
    w = np.r_[lean, np.full(FEATURES - 1, np.sqrt((1 - lean**2) / (FEATURES - 1)))]
    return np.float32(w), np.float32(bias)


def true_rates(params):
    w, bias = jax.device_get(params)
    return stats.norm.cdf((w[0] * SHIFTS + bias) / np.linalg.norm(w))


def by_group(params, data):
    return rates.positive_rate(data[0] @ params[0] + params[1], data[1], num_groups=3)


# What alx measures, and the truth from the groups' true rates.
MEASURES = {
    "pairs": (lambda *args: rates.gaps(by_group(*args)), lambda r: r[[1, 2, 2]] - r[[0, 0, 1]]),
    "overall": (lambda *args: rates.gaps(by_group(*args), overall=True), lambda r: r - SHARES @ r),
    "rate": (lambda p, data: rates.positive_rate(data[0] @ p[0] + p[1]), lambda r: SHARES @ r),
}


def dual_for(kind, bound):
    return alx.at_most(bound) if kind == "rate" else alx.between(-bound, bound, shape=3)


def show(name, said, held):
    said, held = np.array(said), np.array(held)
    print(f"| {name} | {held.sum()} | {said.sum()} | {(said & held).sum()} |", flush=True)


def reports(name, kind, params, rows, bounds):
    """`bounds` are multiples of the true value, from which each repeat's bound is drawn."""
    (measure, truth), random = MEASURES[kind], np.random.default_rng(0)
    measure, worst, said, held = jax.jit(measure), np.max(abs(truth(true_rates(params)))), [], []
    for share in random.uniform(*bounds, REPEATS):
        values = measure(params, sample(random, rows))
        said.append(bool(alx.report(dual_for(kind, share * worst), values, confidence=CONFIDENCE)))
        held.append(share >= 1)
    show(f"report: {name}", said, held)


def finishes(name, kind, params, rows, bound, split=True):
    """`alx.finish` on fresh samples. The new function object is compiled anew, and so sees the patch."""
    (measure, truth), random, dual = MEASURES[kind], np.random.default_rng(0), dual_for(kind, bound)
    measure = functools.partial(measure)
    unsplit = contextlib.nullcontext() if split else mock.patch.object(evaluation, "part_of", lambda whole, _: whole)
    said, held = [], []
    with unsplit:
        for _ in range(REPEATS):
            finished, report = alx.finish(
                params, measure, dual, CONFIDENCE, batches=[sample(random, rows)], progress=False
            )
            said.append(bool(report))
            held.append(np.max(abs(truth(true_rates(finished)))) <= bound)
    show(f"finish: {name}" + ("" if split else ", rows not split"), said, held)


def means(name, draws, truth):
    """Of the upper ends of `alx.mean` without `within`, the shares that are finite and that are below the truth."""
    _, high = alx.interval(jax.jit(jax.vmap(alx.mean))(draws), 1 - CONFIDENCE)
    print(f"| {name} | {np.isfinite(high).mean():.1%} | {np.mean(high < truth):.1%} |", flush=True)


def main():
    print(f"| Case, {REPEATS} repeats | The bound holds | alx says so | It says so, and it holds |")
    reports("gaps, 2,000 rows, bound 0.5 to 2 times the truth", "pairs", model(0.3, -0.5), 2000, (0.5, 2))
    reports("gaps, bound just broken", "pairs", model(0.6, -0.5), 2000, (0.99, 0.99))
    reports("gaps to the overall rate, just broken", "overall", model(0.6, -0.5), 2000, (0.99, 0.99))
    reports("rate of 0.002, 3,000 rows, bound 0.5 to 2 times", "rate", model(0.0, -2.88), 3000, (0.5, 2))
    reports("rate of 0.002, just broken", "rate", model(0.0, -2.88), 3000, (0.99, 0.99))
    for split in (True, False):
        finishes("gaps from 0.33 to 0.15, 3,000 rows", "pairs", model(0.85, -0.5), 3000, 0.15, split)
    finishes("rate from 0.09 to 0.02, 1,000 rows", "rate", model(0.3, -1.45), 1000, 0.02)
    print("\n| Mean of 500 values, 2,000 repeats | An upper end is given | It is given, and is wrong |")
    random, shape = np.random.default_rng(0), (2000, 500)
    means("Gaussian", random.normal(size=shape), 0)
    means("exponential", random.exponential(size=shape), 1)
    means("squared Gaussian", random.normal(size=shape) ** 2, 1)
    means("lognormal, σ = 1", random.lognormal(size=shape), np.exp(0.5))
    means("squared Student t₃", random.standard_t(3, shape) ** 2, 3)


if __name__ == "__main__":
    main()
