"""`project` as the last layer of a network that learns to solve DC3's programs, beside the `pinet-hcnn` package.

Run from the repository's root: python -m benchmarks.learning_to_optimize [section ...]

The programs are those of Donti, Rolnick and Kolter, DC3: A learning method for optimization with hard constraints,
ICLR 2021, drawn with their seed. Minimise ½yᵀQy + pᵀy, or ½yᵀQy + pᵀsin(y), subject to Ay = b and Gy ≤ h, with 100
variables and 50 constraints of each kind. Only b varies. The network maps b to a point, which is projected, and trains
on the cost alone.
"""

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

VARIABLES, ROWS, BATCH, STEPS = 100, 50, 256, 2500
LEARNING_RATE, TARGET = 6e-3, 1e-5

_random = np.random.RandomState(17)
Q, P = _random.random((2, VARIABLES))
A = _random.normal(size=(ROWS, VARIABLES))
TRAIN, VALIDATION, TEST = np.split(_random.uniform(-1, 1, (10_000, ROWS)), [8334, 9167])
G = _random.normal(size=(ROWS, VARIABLES))
H = abs(G @ np.linalg.pinv(A)).sum(1)  # So that y = A⁺b is feasible for every b in the cube.
NETWORK = nn.Sequential([nn.Dense(200), nn.relu, nn.Dense(200), nn.relu, nn.Dense(VARIABLES)])


def convex(y):
    return 0.5 * y**2 @ Q + y @ P


def non_convex(y):
    return 0.5 * y**2 @ Q + jnp.sin(y) @ P


# The mean costs on the test set in the paper's tables 1 and 2: of OSQP or IPOPT, and of DC3.
PUBLISHED = {convex: (-15.05, -13.46), non_convex: (-11.59, -10.66)}


def violation(y, b):
    y = np.asarray(y, np.float64)
    return max(abs(y @ A.T - b).max(), (y @ G.T - H).max())


def optimal_cost(b):
    """Of the convex program. In the variables √Q·y it is a projection, which is non-negative least squares."""
    null, start = np.linalg.svd(A / Q**0.5)[2][ROWS:].T, np.linalg.lstsq(A / Q**0.5, b)[0]
    normals, target = G / Q**0.5 @ null, null.T @ (-P / Q**0.5)
    system, unit = np.vstack([-normals.T, normals @ target - H + G / Q**0.5 @ start]), np.eye(ROWS + 1)[-1]
    residual = system @ optimize.nnls(system, unit)[0] - unit
    return convex((start + null @ (target - residual[:-1] / residual[-1])) / Q**0.5)


@jax.vmap
def with_outcome(y, b):
    return alx.project(y, lambda y, b: A @ y - b, inequality=lambda y, b: G @ y - H, constraint_args=(b,))


def by_alx(y, b):
    return with_outcome(y, b)[0]


def by_pinet(iterations, sigma, omega, backward=25):
    import pinet

    equality = pinet.EqualityConstraint(jnp.asarray(A)[None], jnp.zeros((1, ROWS, 1)), var_b=True)
    high = jnp.asarray(H)[None, :, None]
    layer = pinet.Project(equality, pinet.AffineInequalityConstraint(jnp.asarray(G)[None], high - jnp.inf, high))

    def project(y, b, iterations=iterations, sigma=sigma, omega=omega):
        given = pinet.ProjectionInstance(x=y[..., None], eq=pinet.EqualityConstraintsSpecification(b=b[..., None]))
        return layer.call(y_raw=given, sigma=sigma, omega=omega, n_iter=iterations, n_iter_bwd=backward)[0].x[..., 0]

    return project


def training(layer, cost, state=None):
    tx = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, STEPS))

    def step(state, b):
        params, opt_state = state
        gradient = jax.grad(lambda p: cost(layer(NETWORK.apply(p, b), b)).mean())(params)
        updates, opt_state = tx.update(gradient, opt_state)
        return optax.apply_updates(params, updates), opt_state

    params = NETWORK.init(jax.random.key(0), TEST)
    return timing.Case(step, state or (params, tx.init(params)), TRAIN[:BATCH])


@functools.cache
def trained(cost):
    """The training step with `project` in its final state, and the CPU seconds that training took."""
    case, start = training(by_alx, cost), time.process_time()
    for rows in np.random.default_rng(1).integers(len(TRAIN), size=(STEPS, BATCH)):
        case.state = case.step(case.state, jnp.asarray(TRAIN[rows]))
    jax.block_until_ready(case.state)
    return case, time.process_time() - start


def costs():
    print(f"The convex programs' optimal cost, by SciPy: {np.mean([optimal_cost(b) for b in TEST]):.3f}")
    print("| Programs | Solver | DC3 | alx | Above the solver | Worst violation | Converged | Training, CPU s |")
    for cost, (solver, dc3) in PUBLISHED.items():
        case, seconds = trained(cost)
        y, outcome = jax.jit(with_outcome)(NETWORK.apply(case.state[0], TEST), TEST)
        mean = cost(np.asarray(y, np.float64)).mean()
        quality = f"{mean:.3f} | {1 - mean / solver:.2%} | {violation(y, TEST):.1e} | {outcome.converged.mean():.1%}"
        print(f"| {cost.__name__} | {solver} | {dc3} | {quality} | {seconds:.0f} |", flush=True)


def tuned_pinet(points, b):
    """For more and more iterations, until they meet the target: the best σ and ω, and the fewest backward iterations.

    With a small σ pinet is soon feasible, but far from the nearest point, so it must also come within 0.1% of that.
    The backward iterations must give the cost's gradient to within 5%.
    """
    nearest, slope = jax.jit(by_alx)(points, b), jax.jit(jax.grad(lambda y: convex(by_alx(y, b)).sum()))(points)

    def error(iterations, sigma, omega):
        y = layer(points, b, iterations, sigma, omega)
        return max(violation(y, b) / TARGET, np.linalg.norm(y - nearest) / np.linalg.norm(nearest) / 1e-3)

    def is_enough(*settings):
        found = jax.grad(lambda y: convex(by_pinet(*settings)(y, b)).sum())(points)
        return np.linalg.norm(found - slope) < 0.05 * np.linalg.norm(slope)

    layer = by_pinet(0, 1.0, 1.7)
    for iterations in (50, 100, 200, 400):
        settings = itertools.product((0.1, 0.3, 0.6, 1.0, 2.0, 4.0), (1.5, 1.7, 1.9))
        least, sigma, omega = min((error(iterations, s, o), s, o) for s, o in settings)
        yield iterations, sigma, omega, next((n for n in (5, 10) if is_enough(iterations, sigma, omega, n)), 25)
        if least < 1:
            break


def against_pinet():
    """A whole training step of the same trained network, with each layer."""
    if not importlib.util.find_spec("pinet"):
        return print("pinet is not installed: pip install --no-deps pinet-hcnn beartype")
    state = trained(convex)[0].state
    settings = [(100, 1.0, 1.7, 25), *tuned_pinet(NETWORK.apply(state[0], VALIDATION[:BATCH]), VALIDATION[:BATCH])]
    layers = {"alx": by_alx} | {
        "pinet, {} iterations, σ = {}, ω = {}, {} backward".format(*s): by_pinet(*s) for s in settings
    }
    ends = {name: jax.jit(layer)(NETWORK.apply(state[0], TEST), TEST) for name, layer in layers.items()}
    cases = {name: training(layer, convex, state) for name, layer in layers.items()}
    times = timing.interleave(cases, 1, 25)
    print("| Layer | Test cost | Worst violation | Step, ms | Against alx | Compile, s |")
    for name, case in cases.items():
        quality = f"{convex(np.asarray(ends[name], np.float64)).mean():.3f} | {violation(ends[name], TEST):.1e}"
        speed = f"{1e3 * np.median(times[name]):.1f} | {np.median(times[name] / times['alx']):.2f}×"
        print(f"| {name} | {quality} | {speed} | {case.compile_time:.1f} |")


if __name__ == "__main__":
    timing.main(__doc__, costs, against_pinet)
