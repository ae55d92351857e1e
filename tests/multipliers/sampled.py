"""Problems whose constraints are on fresh points, with SciPy's answers on a fine grid."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

import alx

GRID = np.linspace(-1, 1, 1001)
CENTRES, WIDTH = np.linspace(-1.1, 1.1, 12), 0.25
_random = np.random.default_rng(0)
X = _random.uniform(-1, 1, 200)
Y = X + 0.5 * np.sin(6 * X) + 0.1 * _random.normal(size=200)  # It falls on two stretches.


def bumps(x, xp=jnp):
    """The basis functions at each point, and their slopes."""
    distance = (x[:, None] - CENTRES[None]) / WIDTH
    height = xp.exp(-(distance**2) / 2)
    return height, -distance / WIDTH * height


DESIGN = bumps(X, np)[0]


def loss(w):
    return ((DESIGN @ w - Y) ** 2).mean()


def slopes(w, x):
    return bumps(x)[1] @ w


def least_monotone_loss():
    rows = bumps(GRID, np)[1]
    rising = {"type": "ineq", "fun": lambda w: rows @ w, "jac": lambda w: rows}
    gradient = lambda w: 2 * DESIGN.T @ (DESIGN @ w - Y) / len(Y)  # noqa: E731
    result = optimize.minimize(loss, np.zeros(12), jac=gradient, constraints=rising, method="SLSQP", tol=1e-12)
    assert result.success
    return result.fun


def mlp(params, x):
    return jnp.tanh(x[:, None] * params["scale"][None] + params["shift"][None]) @ params["out"]


def network(outputs=(), **options):
    scale, shift, out = (np.random.default_rng(i).normal(size=s) for i, s in enumerate([32, 32, (32, *outputs)]))
    return alx.methods.network(mlp, {"scale": 3 * scale, "shift": 2 * shift, "out": out / 32}, **options)


def train(terms, dual, steps, seed=0, rate=0.03):
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps), eps=1e-30)

    def step(carry, key):
        w, opt_state, dual = carry
        _, gradient, dual = alx.value_and_grad(terms)(w, dual, jax.random.uniform(key, (64,), minval=-1))
        with jax.numpy_dtype_promotion("standard"):
            update, opt_state = optimizer.update(gradient, opt_state)
        return (w + update, opt_state, dual), None

    w = jnp.zeros(12)
    (w, _, dual), _ = jax.lax.scan(step, (w, optimizer.init(w), dual), jax.random.split(jax.random.key(seed), steps))
    return w, dual
