"""What `finish` costs in loss: on convex problems against SciPy, on a Deep Ritz network, and with tied scores.

Each model is finished twice: with `terms`, and with the values alone, which gives the shortest move.
Run from the repository's root: python -m benchmarks.finishing [convex] [ritz] [ties]
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

import alx


def both(params, terms, duals):
    functions = terms, lambda params: terms(params)[1]
    return [alx.finish(params, function, duals, progress=False) for function in functions]


def convex_problem(kind, seed):
    """A regression on 10 correlated features whose units span four decades, with a norm bound and two linear ones."""
    random = np.random.default_rng(seed)
    units = 10 ** random.uniform(-2, 2, 10)
    x = random.normal(size=(300, 10)) @ (np.eye(10) + 0.4 * random.normal(size=(10, 10)))
    truth, noise = random.normal(size=10), random.normal(size=300)
    rows = truth + random.normal(size=(2, 10))
    rows *= np.sign(rows @ truth)[:, None]

    def terms(w, xp=jnp):
        w = w * units
        z = x @ w
        loss = (z - x @ truth - noise) ** 2 if kind == "squares" else xp.logaddexp(0, -np.sign(x @ truth + noise) * z)
        return loss.mean(), xp.append(rows @ w / (rows @ truth), w @ w / (truth @ truth))

    def optimum(bound):
        constraint = {"type": "ineq", "fun": lambda v: bound - terms(v / units, np)[1]}
        options = {"ftol": 1e-12, "maxiter": 500}
        found = optimize.minimize(lambda v: terms(v / units, np)[0], 0 * truth, constraints=constraint, options=options)
        return found.x / units, found.fun

    return terms, optimum


def convex(seeds=6):
    print(
        "| Loss | Outside by | Inside after | Above the optimal loss: median, worst | With the values alone | Passes |"
    )
    for kind, outside in itertools.product(("squares", "logistic"), (0.01, 0.2)):
        rows = []
        for seed in range(seeds):
            terms, optimum = convex_problem(kind, seed)
            (w, report), (shortest, _) = both(optimum(0.5 * (1 + outside))[0], terms, alx.at_most(0.5, shape=3))
            above = [terms(np.asarray(x), np)[0] / optimum(0.5)[1] - 1 for x in (w, shortest)]
            rows.append([report.feasible, *above, report.restoration.passes])
        inside, *above, passes = np.array(rows, float).T
        cells = " | ".join(f"{np.median(x):.2%}, {x.max():.2%}" for x in above)
        print(f"| {kind} | {outside:.0%} | {inside.sum():.0f} of {seeds} | {cells} | {np.median(passes):.0f} |")


def network(params, point):
    for w, b in params[:-1]:
        point = jnp.tanh(point @ w + b)
    return (point @ params[-1][0] + params[-1][1])[..., 0]


def exact(points):
    return np.sin(np.pi * points).prod(-1)


NODES, WEIGHTS = np.polynomial.legendre.leggauss(20)
INTERIOR = np.array(list(itertools.product((NODES + 1) / 2, repeat=2)))
AREAS = np.outer(WEIGHTS, WEIGHTS).ravel() / 4
EDGE = np.array([pair[::way] for pair in itertools.product((0, 1), np.linspace(0, 1, 32)) for way in (1, -1)])


def ritz_terms(params):
    """The energy of −Δu = 2π²·sin(πx)·sin(πy) on the unit square, and the mean square of u on the boundary."""
    u, slope = jax.vmap(jax.value_and_grad(network, 1), (None, 0))(params, INTERIOR)
    return AREAS @ ((slope**2).sum(1) / 2 - 2 * np.pi**2 * exact(INTERIOR) * u), jnp.mean(network(params, EDGE) ** 2)


@jax.jit
def train_ritz(key, steps=2500):
    """By L-BFGS on a stiff penalty, which leaves the network accurate and the problem badly conditioned."""
    shapes, tx = zip(jax.random.split(key, 3), itertools.pairwise((2, 20, 20, 1)), strict=True), optax.lbfgs()
    params = [(jax.random.normal(k, shape) / shape[0] ** 0.5, jnp.zeros(shape[1])) for k, shape in shapes]

    def penalised(params):
        return jnp.array(ritz_terms(params)) @ np.array([1.0, 3000.0])

    def step(state, _):
        value, grads = optax.value_and_grad_from_state(penalised)(state[0], state=state[1])
        updates, opt_state = tx.update(grads, state[1], state[0], value=value, grad=grads, value_fn=penalised)
        return (optax.apply_updates(state[0], updates), opt_state), None

    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0][0]


def ritz(seeds=3):
    points = np.random.default_rng(0).uniform(size=(4000, 2))

    def error(params):
        return np.linalg.norm(network(params, points) - exact(points)) / np.linalg.norm(exact(points))

    print("| Seed | Relative error, 20% outside | After finish | With the values alone | Inside | Passes |")
    for seed in range(seeds):
        params = train_ritz(jax.random.key(seed))
        (new, report), (shortest, _) = both(params, ritz_terms, alx.at_most(ritz_terms(params)[1] / 1.2))
        errors = " | ".join(f"{error(p):.4f}" for p in (params, new, shortest))
        print(f"| {seed} | {errors} | {report.feasible} | {report.restoration.passes} |")


def tied_problem(seed):
    """A logistic model of three binary features and the group, fitted without a bound: 16 blocks of tied scores."""
    random = np.random.default_rng(seed)
    group = random.integers(2, size=4000)
    x = np.column_stack([random.random((4000, 3)) < 0.35 + 0.25 * group[:, None], group, np.ones(4000)])
    label = x @ [*random.uniform(0.5, 2, 3), 0, -2] + random.logistic(size=4000) > 0
    fitted = optimize.minimize(lambda w: np.logaddexp(0, (1 - 2 * label) * (x @ w)).mean(), np.zeros(5)).x

    def terms(w):
        return jnp.logaddexp(0, (1 - 2 * label) * (x @ w)).mean(), alx.rates.demographic_parity(x @ w, group)

    shifts = np.array([[0, 0, 0, *pair] for pair in itertools.product(np.linspace(-3, 3, 61), repeat=2)])
    blocks, block = np.unique(x, axis=0, return_inverse=True)
    logits, (negatives, positives) = (fitted + shifts) @ blocks.T, (np.bincount(block, label == y) for y in (0, 1))
    gaps = (logits > 0) @ np.bincount(block, group / group.sum() - (1 - group) / (1 - group).sum())
    losses = (np.logaddexp(0, logits) @ negatives + np.logaddexp(0, -logits) @ positives) / 4000
    return fitted, terms, losses[abs(gaps) <= 0.03].min()  # The loss at the best pair of thresholds on a grid.


def ties(seeds=10):
    print("| Seed | Gap | Gap after | Loss | Loss after | With the best two thresholds | Passes |")
    for seed in range(seeds):
        w, terms, best = tied_problem(seed)
        new, report = alx.finish(w, terms, alx.between(-0.03, 0.03), progress=False)
        figures = [terms(p)[1].value for p in (w, new)] + [terms(p)[0] for p in (w, new)] + [best]
        print(f"| {seed} | {' | '.join(f'{x:.3f}' for x in figures)} | {report.restoration.passes} |")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("convex", "ritz", "ties"):
        globals()[name]()
