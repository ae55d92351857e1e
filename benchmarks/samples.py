"""Constraints on fresh samples: python -m benchmarks.samples [seeds]

Learning to optimise: a network maps a problem's data to its solution, and no problem is ever seen twice. Multipliers
from a network, with no setting touched, stand beside a bound on the batch's worst value and beside fixed penalties
over a grid of weights. SLSQP solves each test problem for reference.
"""

import functools
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

import alx

VARIABLES, EQUALITIES, INEQUALITIES = 10, 3, 5
STEPS, BATCH, TESTS = 3000, 64, 200
WEIGHTS = {"squared": (100, 300, 1000, 3000, 10000), "absolute": (4, 6, 8, 12, 16, 32)}

_random = np.random.default_rng(0)
CURVATURE, TARGET = _random.uniform(0.5, 1.5, VARIABLES), _random.normal(size=VARIABLES)
A, G = (_random.normal(size=(rows, VARIABLES)) / VARIABLES**0.5 for rows in (EQUALITIES, INEQUALITIES))
G *= np.sign(G @ TARGET)[:, None]  # So that the inequalities often bind.


class MLP(nn.Module):
    outputs: int
    width: int

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(self.outputs)(x)


SOLVER = MLP(VARIABLES, 32)


def draw(key, count):
    """The right-hand sides of: minimise ½ Σ c·(y − t)², subject to A y = b and G y ≤ h."""
    return jax.random.uniform(key, (count, EQUALITIES + INEQUALITIES), minval=-0.5, maxval=0.5)


def judged(y, data):
    """One problem's objective, and its residuals."""
    values = {"equal": A @ y - data[:EQUALITIES], "below": G @ y - data[EQUALITIES:]}
    return 0.5 * (CURVATURE * (y - TARGET) ** 2).sum(), values


@jax.jit
def solved(params, data):
    return jax.vmap(judged)(SOLVER.apply(params, data), data)


def optimum(data):
    constraints = [
        {"type": "eq", "fun": lambda y: judged(y, data)[1]["equal"], "jac": lambda y: A},
        {"type": "ineq", "fun": lambda y: -judged(y, data)[1]["below"], "jac": lambda y: -G},
    ]
    options = {"jac": lambda y: CURVATURE * (y - TARGET), "constraints": constraints, "method": "SLSQP", "tol": 1e-10}
    result = optimize.minimize(lambda y: judged(y, data)[0], np.zeros(VARIABLES), **options)
    assert result.success, result.message
    return result.fun


def train(gradient, duals, key):
    """`gradient(params, duals, data)` returns what `alx.value_and_grad`'s function does."""
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))

    def step(carry, key):
        params, opt_state, duals = carry
        _, grads, duals = gradient(params, duals, draw(key, BATCH))
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state, duals), None

    params = SOLVER.init(key, draw(key, 1))
    return jax.lax.scan(step, (params, optimizer.init(params), duals), jax.random.split(key, STEPS))[0][0]


@functools.partial(jax.jit, static_argnums=0)
def with_multipliers(learned, key):
    def terms(params, data):
        objective, values = solved(params, data)
        return objective.mean(), {name: alx.Measurement(v, features=data) for name, v in values.items()}

    def method(outputs):
        module = MLP(outputs, 32)
        return alx.methods.network(module.apply, module.init(key, draw(key, 1))) if learned else None

    duals = {
        "equal": alx.equal_to(0.0, shape=EQUALITIES, method=method(EQUALITIES)),
        "below": alx.at_most(0.0, shape=INEQUALITIES, method=method(INEQUALITIES)),
    }
    return train(alx.value_and_grad(terms), duals, key)


@functools.partial(jax.jit, static_argnums=0)
def with_penalty(form, weight, key):
    def loss(params, data):
        objective, values = solved(params, data)
        excess = jnp.concatenate([abs(values["equal"]), jnp.maximum(values["below"], 0)], 1)
        return objective.mean() + weight * (excess**2 if form == "squared" else excess).sum(1).mean()

    return train(lambda params, _, data: (None, jax.grad(loss)(params, data), None), None, key)


def main(seeds):
    data = draw(jax.random.key(1000), TESTS)
    best = np.mean([optimum(row) for row in np.asarray(data, float)])
    runs = {"network": functools.partial(with_multipliers, True)}
    runs |= {f"{form} {w}": functools.partial(with_penalty, form, float(w)) for form in WEIGHTS for w in WEIGHTS[form]}
    runs |= {"worst sample": functools.partial(with_multipliers, False)}
    print(f"Medians of {seeds} seed(s). Violations are each problem's worst, averaged over {TESTS} new problems.")
    print(f"{'':16}{'above SLSQP':>12}{'equalities':>12}{'inequalities':>14}")
    for name, run in runs.items():
        rows = []
        for seed in range(seeds):
            objective, values = jax.device_get(solved(run(jax.random.key(seed)), data))
            worst = abs(values["equal"]).max(1), values["below"].clip(0).max(1)
            rows.append([objective.mean() / best - 1, *(w.mean() for w in worst)])
        gap, equal, below = np.median(rows, 0)
        print(f"{name:16}{gap:12.2%}{equal:12.4f}{below:14.4f}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
