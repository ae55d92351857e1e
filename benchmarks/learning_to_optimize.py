"""`project` as the last layer of a network that learns to solve quadratic programs, beside the `pinet-hcnn` package.

Run from the repository's root: python -m benchmarks.learning_to_optimize

The family is: minimise ½yᵀQy + pᵀy subject to Ay = b and Gy ≤ h, with 100 variables and 50 constraints of each
kind. Only b varies. The network maps b to a point, which is projected, and trains on the cost alone.
"""

import argparse
import functools
import importlib.util
import itertools
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

import alx
from benchmarks import timing

VARIABLES, ROWS, BATCH = 100, 50, 256
TARGET = 1e-5

_random = np.random.default_rng(0)
Q, P = _random.uniform(size=(2, VARIABLES))
A, G = _random.normal(size=(2, ROWS, VARIABLES))
H = abs(G @ np.linalg.pinv(A)).sum(1)  # So that y = A⁺b is feasible for every b in the cube.
TRAIN, TUNE, TEST = (_random.uniform(-1, 1, (count, ROWS)) for count in (8192, BATCH, BATCH))
NETWORK = nn.Sequential([nn.Dense(200), nn.relu, nn.Dense(200), nn.relu, nn.Dense(VARIABLES)])


def cost(y):
    return 0.5 * y**2 @ Q + y @ P


def violation(y, b):
    y = np.asarray(y, np.float64)
    return max(abs(y @ A.T - b).max(), (y @ G.T - H).max())


def optimal_cost(b):
    """Exact: in the variables √Q·y the problem is a projection, which is non-negative least squares."""
    null, start = np.linalg.svd(A / Q**0.5)[2][ROWS:].T, np.linalg.lstsq(A / Q**0.5, b)[0]
    normals, target = G / Q**0.5 @ null, null.T @ (-P / Q**0.5)
    system, unit = np.vstack([-normals.T, normals @ target - H + G / Q**0.5 @ start]), np.eye(ROWS + 1)[-1]
    residual = system @ optimize.nnls(system, unit)[0] - unit
    return cost((start + null @ (target - residual[:-1] / residual[-1])) / Q**0.5)


@jax.vmap
def by_alx(y, b):
    return alx.project(y, lambda y, b: A @ y - b, inequality=lambda y, b: G @ y - H, constraint_args=(b,))[0]


def by_pinet(iterations, sigma, omega, backward=25):
    import pinet

    equality = pinet.EqualityConstraint(jnp.asarray(A)[None], jnp.zeros((1, ROWS, 1)), var_b=True)
    high = jnp.asarray(H)[None, :, None]
    layer = pinet.Project(equality, pinet.AffineInequalityConstraint(jnp.asarray(G)[None], high - jnp.inf, high))

    def project(y, b, iterations=iterations, sigma=sigma, omega=omega):
        given = pinet.ProjectionInstance(x=y[..., None], eq=pinet.EqualityConstraintsSpecification(b=b[..., None]))
        return layer.call(y_raw=given, sigma=sigma, omega=omega, n_iter=iterations, n_iter_bwd=backward)[0].x[..., 0]

    return project


def training(layer, tx):
    def step(state, b):
        params, opt_state = state
        updates, opt_state = tx.update(
            jax.grad(lambda p: cost(layer(NETWORK.apply(p, b), b)).mean())(params), opt_state
        )
        return optax.apply_updates(params, updates), opt_state

    params = NETWORK.init(jax.random.key(0), TEST)
    return timing.Case(step, (params, tx.init(params)), TRAIN[:BATCH])


def tuned_pinet(points, target):
    """The fewest iterations, with their best σ and ω, at which pinet meets `target` on these points."""
    layer = by_pinet(0, 1.0, 1.7)
    for iterations in (25, 50, 75, 100, 150, 200, 400):
        settings = itertools.product((0.3, 1.0, 3.0, 10.0, 30.0, 100.0), (1.5, 1.7, 1.9))
        worst, sigma, omega = min((violation(layer(points, TUNE, iterations, s, o), TUNE), s, o) for s, o in settings)
        if worst < target:
            break
    return iterations, sigma, omega


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--x64", action="store_true")
    args = parser.parse_args()
    timing.pin_to_one_core()
    jax.config.update("jax_enable_x64", args.x64)
    print(timing.hardware())
    tx, random = optax.adam(optax.cosine_decay_schedule(3e-3, args.steps)), np.random.default_rng(1)
    batches = [jnp.asarray(TRAIN[random.integers(len(TRAIN), size=BATCH)]) for _ in range(args.steps)]

    def train(layer):
        case, start = training(layer, tx), time.process_time()
        case.state = jax.block_until_ready(functools.reduce(case.step, batches, case.state))
        return case, time.process_time() - start

    layers = {"alx": by_alx}
    runs = {"alx": train(by_alx)}
    if importlib.util.find_spec("pinet"):
        settings = tuned_pinet(NETWORK.apply(runs["alx"][0].state[0], TUNE), TARGET)
        for name, chosen in {"pinet, default": (100, 1.0, 1.7), "pinet, tuned": settings}.items():
            layers[label := "{} ({} iterations, σ = {}, ω = {})".format(name, *chosen)] = by_pinet(*chosen)
            runs[label] = train(layers[label])
    else:
        print("pinet is not installed: pip install --no-deps pinet-hcnn beartype")

    ends = {name: jax.jit(layers[name])(NETWORK.apply(run.state[0], TEST), TEST) for name, (run, _) in runs.items()}
    times = timing.interleave({name: case for name, (case, _) in runs.items()}, 1, 15)
    print(f"Optimal cost {np.mean([optimal_cost(b) for b in TEST]):.3f}")
    print(
        "| Layer | Held-out cost | Worst violation | Step at the end, ms | Against alx | Training, CPU s | Compile, s |"
    )
    for name, (case, seconds) in runs.items():
        quality = f"{cost(np.asarray(ends[name], np.float64)).mean():.3f} | {violation(ends[name], TEST):.1e}"
        speed = f"{1e3 * np.median(times[name]):.0f} | {np.median(times[name] / times['alx']):.2f}×"
        print(f"| {name} | {quality} | {speed} | {seconds:.0f} | {case.compile_time:.0f} |")


if __name__ == "__main__":
    main()
