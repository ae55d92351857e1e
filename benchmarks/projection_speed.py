"""What a projection costs per step, in compile time and in memory. It needs Linux, to pin a core.

Run from the repository's root: python -m benchmarks.projection_speed [section ...]
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import alx
from benchmarks import timing
from benchmarks.speed import ADAM, MLP, Job, Transformer
from benchmarks.timing import Case, compare


def training(job, tx=ADAM, fix=lambda params: params):
    def step(state, batch):
        params, opt_state = state
        updates, opt_state = tx.update(jax.grad(lambda p: job.measure(p, batch)[0])(params), opt_state, params)
        return fix(optax.apply_updates(params, updates)), opt_state

    return Case(step, (job.params, tx.init(job.params)), job.batch)


def projected(job, select=lambda params: params):
    size = optax.tree.norm(select(job.params), squared=True)
    return training(job, alx.projected(ADAM, lambda p: optax.tree.norm(select(p), squared=True) / size - 1))


def renormalized(job):
    size = optax.tree.norm(job.params)
    return training(job, fix=lambda params: optax.tree.scale(size / optax.tree.norm(params), params))


def compare_all(title, job, steps, rounds):
    cases = {"unconstrained": training(job), "renormalised by hand": renormalized(job)}
    cases |= {"one layer's norm": projected(job, lambda params: params["head"]), "norm of all": projected(job)}
    pairs = [("norm of all", "renormalised by hand"), *((name, "unconstrained") for name in list(cases)[1:])]
    compare(f"{title}, {job.size:,} parameters", cases, pairs, steps, rounds)


def small():
    compare_all("MLP, batch 256", Job(MLP(160), (256, 96)), 50, 60)


def large():
    compare_all("Transformer, 4 × 128 tokens", Job(Transformer(512, 8), (4, 128, 64)), 1, 7)


def manifolds():
    """A tied autoencoder, trained on 256 rows a step, whose matrix has unit rows or orthonormal columns."""

    def unit_rows(w):
        return jnp.sum(w**2, 1) - 1

    def orthogonality(w):
        return w.T @ w - jnp.eye(w.shape[1])

    def renormalize(w):
        return w / jnp.linalg.norm(w, axis=1, keepdims=True)

    def retract(w):
        q, r = jnp.linalg.qr(w)
        return q * jnp.sign(jnp.diag(r))

    def step(state, x, tx, fix, constraint):
        w, opt_state, worst = state
        gradient = jax.grad(lambda w: jnp.mean((nn.relu(x @ w.T) @ w * (w.shape[1] / len(w)) - x) ** 2))(w)
        update, opt_state = tx.update(gradient, opt_state, w)
        w = fix(w + update)
        with jax.default_matmul_precision("highest"):
            return w, opt_state, jnp.maximum(worst, jnp.nan_to_num(abs(constraint(w)), nan=jnp.inf).max())

    random, adam = np.random.default_rng(0), optax.adam(1e-3)
    for constraint, fix, rows, columns, steps in (
        (unit_rows, renormalize, 16_384, 512, 2),
        (orthogonality, retract, 5120, 128, 10),
    ):
        cases = {}
        for n in (rows // 10, rows):
            w, x = fix(jnp.asarray(random.normal(size=(n, columns)))), random.normal(size=(256, columns))
            for name, tx, after in (
                ("projected", alx.projected(adam, constraint), lambda w: w),
                (fix.__name__, adam, fix),
            ):
                train = functools.partial(step, tx=tx, fix=after, constraint=constraint)
                cases[f"{name}, {n:,} × {columns}"] = Case(train, (w, tx.init(w), jnp.zeros(())), x)
        names = list(cases)
        compare(constraint.__name__, cases, [names[:2], names[2:], (names[2], names[0])], steps, 20)
        print(
            "Worst residual over",
            21 * steps,
            "steps:",
            {name: f"{case.state[2]:.1e}" for name, case in cases.items()},
        )


def layers():
    """`project` and its derivative on a batch, for curved sets and for sparse ones with thousands of rows."""
    random = np.random.default_rng(0)
    weights, ramp = 10 ** random.uniform(-1, 1, 100), np.linspace(0, 1, 2000)
    problems = {
        "ellipsoid in 100 dimensions": (random.normal(size=(256, 100)), None, lambda p: weights @ p**2 - 1),
        "4 friction cones": (
            random.normal(size=(256, 4, 3)),
            None,
            lambda p: jnp.linalg.norm(p[:, :2], axis=1) - p[:, 2] / 2,
        ),
        "simplex, 2,001 rows": (random.normal(size=(32, 2000)), lambda p: p.sum() - 1, jnp.negative),
        "increasing sequence, 1,999 rows": (ramp + 0.01 * random.normal(size=(32, 2000)), None, lambda p: -jnp.diff(p)),
    }
    print("\n| Set | Batch | Point and derivative, ms | Compile, s | Converged |")
    for name, (points, equality, inequality) in problems.items():

        def reading(x, equality=equality, inequality=inequality):
            point, outcome = alx.project(x, equality, inequality=inequality)
            return jnp.sum(jnp.sin(point)), outcome.converged

        solve = jax.vmap(jax.grad(reading, has_aux=True))
        case = Case(lambda _, x, solve=solve: solve(x), (points, np.zeros(len(points), bool)), points)
        step = np.median(timing.interleave({name: case}, 1, 3)[name])
        print(f"| {name} | {len(points)} | {1e3 * step:.0f} | {case.compile_time:.0f} | {case.state[1].mean():.1%} |")


if __name__ == "__main__":
    timing.main(__doc__, small, large, manifolds, layers)
