"""Every public entry point at three sizes: its first call, its later calls and its memory. It needs Linux.

Run from the repository's root: python -m benchmarks.breadth [word ...], where a word picks the rows that contain it.
"""

import argparse
import ctypes
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import alx
from benchmarks import timing

SIZES, FEATURES, STEPS = (1_000, 10_000, 100_000), 20, 1000


def rows(n):
    """Features, labels and four groups whose labels differ in rate."""
    random = np.random.default_rng(0)
    x, groups = random.normal(size=(n, FEATURES)).astype(np.float32), random.integers(4, size=n)
    x[:, 0] += groups / 2
    return jax.device_put((x, x[:, :5].sum(1) + random.normal(size=n) > 1, groups))


def gaps(w, batch):
    return alx.rates.demographic_parity(batch[0] @ w, batch[2], num_groups=4)


def terms(w, batch):
    return optax.sigmoid_binary_cross_entropy(batch[0] @ w, batch[1]).mean(), gaps(w, batch)


W = jnp.full(FEATURES, 0.3)


def parity(bound=0.05):
    return alx.between(-bound, bound, shape=gaps(W, rows(8)).value.shape)


def observed(n):
    return jax.jit(lambda: alx.observe(alx.at_most(1.0, shape=n), jnp.sin(jnp.arange(n)))[0])()


def call(function, *args, jit=False):
    function = jax.jit(function) if jit else function
    return lambda: function(*args)


def penalty_and_observe(dual, values):
    return alx.observe(dual, alx.penalty(dual, values)[1])


def update(tx, n, **extra):
    x = jnp.cos(jnp.arange(n))
    return call(
        lambda x, state: tx.update(x - 1, state, x, **{k: f(x) for k, f in extra.items()}), x, tx.init(x), jit=True
    )


def distance(x):
    return jnp.sum((x - 1) ** 2) / 2


def in_ball(x):
    return jnp.mean(x**2) - 0.25


def lbfgs(n):
    tx = alx.constrained(optax.lbfgs(), in_ball, alx.at_most(0.0))
    return update(tx, n, value=distance, grad=jax.grad(distance), value_fn=lambda _: distance)


def finish(n):
    data, dual = rows(n), parity(0.15)
    w = alx.fit(terms, W, parity(0.17), optax.adam(0.02), 300, data, batch_size=250, progress=False).params
    return lambda: alx.finish(w, terms, dual, batches=[data], progress=False)[0]


def train(function, duals, n):
    data, adam = rows(n), optax.adam(0.02)
    return lambda: bool(function(terms, W, duals, adam, STEPS, data, batch_size=250, progress=False))


def saved_and_restored(dual):
    return serialization.from_bytes(dual, serialization.to_bytes(dual))


def history(n):
    return {name: np.full(n, value) for name, value in alx.metrics(observed(1)).items()}


# Each takes the size, and returns the call to time.
CASES = {
    "`at_most`; elements": lambda n: lambda: alx.at_most(1.0, shape=n),
    "`penalty` and `observe`, in jit; elements": lambda n: call(
        penalty_and_observe, observed(n), jnp.ones(n), jit=True
    ),
    "`penalty` and `observe`, outside jit": lambda n: call(penalty_and_observe, observed(n), jnp.ones(n)),
    "`value_and_grad`, in jit; rows": lambda n: call(alx.value_and_grad(terms), W, parity(), rows(n), jit=True),
    "`value_and_grad`, outside jit": lambda n: call(alx.value_and_grad(terms), W, parity(), rows(n)),
    "`constrained` Adam; parameters": lambda n: update(alx.constrained(optax.adam(0.1), in_ball, alx.at_most(0.0)), n),
    "`constrained` L-BFGS; parameters": lbfgs,
    "`projected` Adam; parameters": lambda n: update(alx.projected(optax.adam(0.1), in_ball), n),
    "`project_gradient`; parameters": lambda n: update(alx.project_gradient(in_ball), n),
    "`project`; dimensions": lambda n: call(lambda x: alx.project(x, in_ball), jnp.cos(jnp.arange(n)), jit=True),
    "a fairness gap, in jit; rows": lambda n: call(gaps, W, rows(n), jit=True),
    "a fairness gap, outside jit": lambda n: call(gaps, W, rows(n)),
    "`mean`, outside jit; rows": lambda n: call(alx.mean, rows(n)[0][:, 0]),
    "`pool`; rows, 100 to a batch": lambda n: call(alx.pool, [gaps(W, rows(100))] * (n // 100)),
    "`interval`; rows": lambda n: call(alx.interval, gaps(W, rows(n)), 0.05),
    "`report`; elements": lambda n: call(lambda dual: str(alx.report(dual)), observed(n)),
    "`report` with `confidence`; rows": lambda n: call(
        lambda *args: str(alx.report(*args, confidence=0.95)), parity(), gaps(W, rows(n))
    ),
    "`metrics`, outside jit; elements": lambda n: call(alx.metrics, observed(n)),
    "`keep_best`, outside jit; elements": lambda n: call(
        alx.keep_best, alx.init_best(W), W, 1.0, observed(n), jnp.ones(n)
    ),
    "`to_bytes` and `from_bytes`; elements": lambda n: call(saved_and_restored, observed(n)),
    "`plot`; steps": lambda n: call(lambda records: bool(alx.plot(records)), history(n)),
    "`finish`; rows": finish,
    f"`fit`, {STEPS:,} steps; rows": lambda n: train(alx.fit, parity(), n),
    "`frontier`, three bounds; rows": lambda n: train(alx.frontier, [parity(b) for b in (0.05, 0.1, 0.15)], n),
}


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10


def seconds(function):
    start = timing.clock()
    jax.block_until_ready(function())
    return timing.clock() - start


def measure(function):
    """The first call with JAX's caches empty, the median later call, and how far a later call raises the host's RSS."""
    jax.clear_caches()
    first = seconds(function)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, later = resident("VmRSS"), [seconds(function)]
    memory = resident("VmHWM") - before
    while sum(later) < 0.2 and len(later) < 20:
        later.append(seconds(function))
    return first, 1e3 * np.median(later), memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--no-pin", action="store_true", help="use every core, as for a GPU")
    args = parser.parse_args()
    if not args.no_pin:
        timing.pin_to_one_core()
    print(f"{timing.hardware()}. Each cell gives the sizes {', '.join(f'{n:,}' for n in SIZES)}.\n")
    print("| Call; what the size counts | First call, s | Later calls, ms | Memory, MiB |\n|---|---|---|---|")
    for name, make in CASES.items():
        if not args.words or any(word in name for word in args.words):
            first, later, memory = zip(*(measure(make(n)) for n in SIZES), strict=True)
            cells = (
                [f"{x:.1f}" for x in first],
                [f"{float(f'{x:.2g}'):,g}" for x in later],
                [f"{x:.0f}" for x in memory],
            )
            print(f"| {name} | {' | '.join(' / '.join(cell) for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
