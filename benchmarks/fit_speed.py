"""What `fit` costs beside a hand-written `lax.scan`, how long its first call takes, and what `tries` finds.

Run from the repository's root, with no compilation cache: python -m benchmarks.fit_speed [first_call] [steps] [tries]
"""

import itertools
import time
from unittest import mock

import jax
import numpy as np
import optax

import alx
from benchmarks import timing
from examples import adult, adult_data

STEPS, BATCH, ROUNDS = 3000, 256, 7


def linear_terms(params, data):
    logits = data.features @ params["w"] + params["b"]
    loss = optax.sigmoid_binary_cross_entropy(logits, data.label).mean()
    return loss, alx.rates.equalized_odds(logits, data.label, data.male)


def linear_job(data):
    params = {"w": np.zeros(data.features.shape[1], np.float32), "b": np.float32(0)}
    return linear_terms, params, alx.between(-0.02, 0.02, shape=2), optax.adam(optax.cosine_decay_schedule(0.02, STEPS))


def cpu_time(function):
    start = time.process_time()
    result = jax.block_until_ready(function())
    return time.process_time() - start, result


def uncompiled_time(function):
    jax.clear_caches()
    return cpu_time(function)[0]


def first_call():
    """A linear classifier under equalised odds, trained and finished, with all of its compilation."""
    data, _ = adult_data.load()
    seconds, result = cpu_time(lambda: alx.fit(*linear_job(data), STEPS, data, batch_size=BATCH, progress=False))
    print(f"First call: {seconds:.2f} s of CPU time. Feasible: {result.report.feasible}")


def by_hand(terms, params, duals, optimizer, data, batch_size, steps):
    """The same steps in one scan that records only the loss. It shuffles on the host, as `fit` does."""

    @jax.jit
    def scan(params, duals, data, rows):
        def step(carry, rows):
            params, opt_state, duals = carry
            loss, grads, duals = alx.value_and_grad(terms)(params, duals, jax.tree.map(lambda x: x[rows], data))
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return (optax.apply_updates(params, updates), opt_state, duals), loss

        return jax.lax.scan(step, (params, optimizer.init(params), duals), rows)

    def train():
        random, size = np.random.default_rng(0), len(data.label)
        rows = np.concatenate([random.permutation(size) for _ in range(steps * batch_size // size + 1)])
        return scan(params, duals, data, rows[: steps * batch_size].reshape(steps, batch_size))

    return train


def by_fit(terms, params, duals, optimizer, data, batch_size, steps):
    """`fit` up to where it calls `finish`."""

    def train():
        with mock.patch("alx.training.fit._finish", lambda job, result, *_: result):
            return alx.fit(terms, params, duals, optimizer, steps, data, batch_size=batch_size, progress=False).params

    return train


def steps():
    """Training alone: `fit`'s loop with its history, against the scan. A first call includes the compilation."""
    data = jax.device_put(adult_data.load()[0])
    weights = adult.model.init(jax.random.key(0), data.features[:1])
    mlp = adult.terms, weights, {"gap": alx.between(-0.02, 0.02)}, adult.tx
    jobs = {"linear": linear_job(data), "MLP": mlp}
    print("| Model | Batch | Steps | Scan, ms a step | fit against the scan | On a first call |")
    for name, size, length in (
        ("linear", 256, STEPS),
        ("linear", 256, 20_000),
        ("MLP", 256, STEPS),
        ("MLP", 256, 20_000),
        ("MLP", 1024, STEPS),
    ):
        cases = [way(*jobs[name], data, size, length) for way in (by_hand, by_fit)]
        first_scan, first_fit = np.min([[uncompiled_time(case) for case in cases] for _ in range(2)], 0)
        scan, fit = np.array([[cpu_time(case)[0] for case in cases] for _ in range(ROUNDS + 1)])[1:].T
        ratios = f"{np.median(fit / scan):.2f}× | {first_fit / first_scan:.2f}×"
        print(f"| {name} | {size} | {length} | {1e3 * np.median(scan) / length:.3f} | {ratios} |")


def tries():
    """`fit(tries=3)` on the held-out jobs. It picks a setting by the loss, without the marks that it is held to."""
    from benchmarks.jobs import held_out, scoring, training

    print("| Job | Seed | Setting chosen | Feasible | Quality | Violation | Marks missed |")
    for seed, name in itertools.product(range(3, 9), held_out.JOBS):  # Seeds 0 to 2 were used to design fit.
        job, (first, key) = scoring.job_named(name), jax.random.split(jax.random.key(seed))

        def draw(params, key, step, job=job):  # Unlike the job's own loop, fit draws anew for every gradient step.
            return job.draw(key, params, step // job.repeats)

        arguments = job.terms, job.init(first), training.duals_of(job), job.optimizer, job.steps * job.repeats, draw
        result = alx.fit(*arguments, key=key, tries=3, progress=False)
        entries = np.linspace(0, len(result.history["step"]) - 1, 12 * scoring.STRETCHES).astype(int)
        path = {
            constraint: np.multiply.outer(result.history[f"{constraint}/value"][entries], np.ones(np.shape(bound)))
            for constraint, (_, bound) in job.bounds.items()
        }
        _, scores = scoring.judge(name, result.params, path)
        row = name, seed, result.setting, result.report.feasible, *np.round(scores[:2], 4), scoring.misses(name, scores)
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    timing.main(__doc__, first_call, steps, tries)
