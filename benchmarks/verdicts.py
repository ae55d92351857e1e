"""How often `alx.report(duals)` is wrong, on noise whose mean is known.

The hardest case for both errors is a mean exactly on the bound, with no tolerance: "feasible" is then wrong for a
constraint that is broken by a hair, and "violated" for one that just holds. A case is clear if the mean is 25
standard errors of the whole run's mean from the bound. In an array all must hold at once, so there the clear inside
case also clears a typical step's worst element.

Run from the repository's root: python -m benchmarks.verdicts
"""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import signal

import alx

CLEAR = 25
SHIFT, LATE = 4 / 3, (0.001, 0.01, 0.02, 0.1, 0.3)  # A step, and the shares of the run that have passed since.
CHUNK = 100  # Steps drawn at a time.


class Noise(NamedTuple):
    draw: Callable  # (generator, shape) -> independent numbers of mean 0 and variance 1.
    correlation: float = 0.0  # Of one step with the next.

    def standard_error(self, steps):
        return math.sqrt((1 + self.correlation) / (1 - self.correlation) / steps)


def gaussian(random, shape):
    return random.standard_normal(shape, np.float32)


def lognormal(sigma):
    size = math.sqrt(math.expm1(sigma**2))
    return Noise(lambda random, shape: np.expm1(sigma * gaussian(random, shape) - sigma**2 / 2) / size)


def events(chance):
    size = math.sqrt(chance * (1 - chance))
    return Noise(lambda random, shape: ((random.random(shape, np.float32) < chance) - chance) / size)


NOISES = {
    "Gaussian": Noise(gaussian),
    "exponential": Noise(lambda random, shape: random.standard_exponential(shape, np.float32) - 1),
    "lognormal, σ = 2": lognormal(2.0),
    "Pareto, index 2.5": Noise(lambda random, shape: (random.pareto(2.5, shape) - 2 / 3) / math.sqrt(20 / 9)),
    "events on 10% of steps": events(0.1),
    "events on 1% of steps": events(0.01),
    "autocorrelated, 0.9": Noise(gaussian, 0.9),
    "autocorrelated, 0.99": Noise(gaussian, 0.99),
}


@jax.jit
@jax.vmap
def observe_all(dual, values):
    return jax.lax.scan(lambda dual, value: (alx.observe(dual, value - dual.bound)[0], None), dual, values)[0]


@jax.jit
def with_bound(duals, bound):
    return jax.vmap(lambda dual: dual.replace(bound=bound))(duals)


def each_of(duals):
    leaves, structure = jax.tree.flatten(jax.device_get(duals))
    return [structure.unflatten(run) for run in zip(*leaves, strict=True)]


def start(runs, shape=()):
    dual = alx.at_most(0.0, shape=shape, method=alx.methods.rectified())
    return jax.tree.map(lambda leaf: np.stack([leaf] * runs), dual)


def after(values, duals=None):
    """Each run's state after its row of values, whose length is a multiple of ten."""
    duals, whole = start(len(values)) if duals is None else duals, values.shape[1] // CHUNK * CHUNK
    for piece in np.split(
        np.float32(values), [*range(CHUNK, whole, CHUNK), *range(whole or 10, values.shape[1], 10)], 1
    ):
        duals = observe_all(duals, piece)
    return duals


def late_changes(length, runs):
    """Gaussian noise whose mean steps by `SHIFT` deviations, up across the bound, or down onto it.

    For each share of the run since the step: wrongly feasible after the step up, and wrongly violated after that down.
    """
    random, done = np.random.default_rng(0), 0
    up = down = after(gaussian(random, (runs, length)))
    for share in LATE:
        more = gaussian(random, (runs, round(share * length) - done))
        if more.shape[1] >= 10:
            up, down, done = after(more + SHIFT, up), after(more - SHIFT, down), done + more.shape[1]
        yield (shares(up, 0.75 * SHIFT)[0], shares(down, -SHIFT)[1]) if done else ()


def simulate(noise, lengths, runs, shape=(), seed=0):
    """For each length, that length, every run's state, and the mean of a step's greatest value."""
    random, phi, done = np.random.default_rng(seed), noise.correlation, 0
    duals = start(runs, shape)
    carried = phi * noise.draw(random, (runs, 1, *shape))
    for length in lengths:
        while done < length:
            values = noise.draw(random, (runs, min(CHUNK, length - done), *shape))
            if phi:
                values, carried = signal.lfilter([math.sqrt(1 - phi**2)], [1, -phi], values, 1, carried)
            duals, done = observe_all(duals, values.astype(np.float32)), done + values.shape[1]
        yield length, duals, values.reshape(*values.shape[:2], -1).max(-1).mean()


def shares(duals, bound):
    """Of the runs, judged against `bound`, the shares called feasible and violated."""
    answers = [alx.report(dual, tolerance=0).feasible for dual in each_of(with_bound(duals, bound))]
    return answers.count(True) / len(answers), answers.count(False) / len(answers)


def error_rates(noise, lengths, runs, shape=()):
    """For each length: wrongly feasible, wrongly violated, and the lesser share of right answers in clear cases."""
    for length, duals, worst in simulate(noise, lengths, runs, shape):
        margin, first = CLEAR * noise.standard_error(length), np.arange(math.prod(shape)).reshape(shape) == 0
        inside = margin + (worst if shape else 0)
        feasible, violated = shares(duals, 0.0)
        if shape:  # One element is on its bound, or clearly outside, and the others are far inside.
            feasible = shares(duals, np.where(first, 0, 100 * inside))[0]
        yield feasible, violated, min(shares(duals, inside)[0], shares(duals, np.where(first, -margin, inside))[1])


def controlled(method, lengths, runs):
    """Minimise ½(x − 2)² with x ≤ 1, seen through noise. Of the verdicts on the last x, the shares that are wrong."""
    optimizer, random = optax.adam(0.01), np.random.default_rng(0)

    def step(carry, noise):
        x, opt_state, dual = carry
        _, grad, dual = alx.value_and_grad(lambda x, e: (0.5 * (x - 2 + e[0]) ** 2, x + 0.3 * e[1]))(x, dual, noise)
        update, opt_state = optimizer.update(grad, opt_state)
        return (x + update, opt_state, dual), None

    advance = jax.jit(jax.vmap(lambda carry, noise: jax.lax.scan(step, carry, noise)[0]))
    first = jnp.ones(()), optimizer.init(jnp.ones(())), alx.at_most(1.0, method=method)
    carry = jax.tree.map(lambda leaf: np.stack([leaf] * runs), first)
    for steps in np.diff([0, *lengths]):
        for done in range(0, steps, CHUNK):
            carry = advance(carry, gaussian(random, (runs, min(CHUNK, steps - done), 2)))
        answers = np.array([alx.report(dual, tolerance=0).feasible for dual in each_of(carry[2])], float)
        yield np.mean((answers == 1) & (carry[0] > 1)), np.mean((answers == 0) & (carry[0] <= 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 1000, 10_000, 100_000])
    args = parser.parse_args()
    lengths = sorted(args.steps)

    def line(name, cells):
        print(
            f"| {name} | " + " | ".join(" / ".join(f"{round(100 * x, 1):g}" for x in cell) for cell in cells) + " |",
            flush=True,
        )

    print("Percent of runs: wrongly feasible / wrongly violated / right in a clear case.\n")
    print("| Noise | " + " | ".join(f"{n:,} steps" for n in lengths) + " |\n" + "|---" * (len(lengths) + 1) + "|")
    for name, noise in NOISES.items():
        line(name, error_rates(noise, lengths, args.runs))
    shorter = [n for n in lengths if n <= 10_000]
    for name in ("Gaussian", "exponential", "events on 10% of steps", "autocorrelated, 0.9"):
        line(f"32 elements, {name}", error_rates(NOISES[name], shorter, args.runs // 2, (32,)))
    for name in ("auto", "pid"):
        line(f"held by `{name}`", controlled(getattr(alx.methods, name)(), shorter, args.runs))
    print("\nPercent of runs whose level changes late: wrongly feasible / wrongly violated.\n")
    print("| Steps before | " + " | ".join(f"{share:.1%} more" for share in LATE) + " |\n" + "|---" * 6 + "|")
    for length in (n for n in lengths if n >= 1000):
        line(f"{length:,}", late_changes(length, args.runs))


if __name__ == "__main__":
    main()
