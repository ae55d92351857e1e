"""Published rules give their sources' numbers.

Figures from Cooper 1.0.1 and PyTorch 2.13 were printed by running them; benchmarks/against_cooper.py has the
problem that `train` repeats. The others are worked out from the rule, beside each test.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import alx
from alx.methods import lagrangian, multiplicative, nu_pi, phr
from tests.helpers import close, feed_many

VIOLATIONS = [1, -1, -3, -1, -0.5, 2, 0.5]
SAVED = Path(__file__).parent / "published_rules.msgpack"


def multipliers(dual, violations):
    return feed_many(dual, jnp.asarray(violations, float))[1][0]


@pytest.mark.parametrize(
    ("make", "settings", "first", "from_cooper"),
    [
        (alx.at_most, {}, 0, [0.1, 0, 0, 1.9, 2.35, 5.05, 3.6]),
        (alx.at_most, {"start": "sparse_sgd"}, 3.5, [3.6, 1.5, 0, 1.9, 2.35, 5.05, 3.6]),
        (alx.at_most, {"smoothing": 0.5, "weight_decay": 0.1}, 1, [1, 0.3, 0, 0.275, 0.635, 2.24025, 2.0506]),
        (
            alx.equal_to,
            {"smoothing": 0.5, "start": "zeros"},
            0,
            [0.6, -0.25, -1.925, -1.7125, -1.35625, 0.296875, 0.323437],
        ),
    ],
)
def test_nu_pi_is_coopers(make, settings, first, from_cooper):
    close(multipliers(make(0.0, method=nu_pi(1.0, 0.1, **settings), multiplier_init=first), VIOLATIONS), from_cooper)


def test_dual_restarts():
    """Gallego-Posada et al., 2022: ascent while the bound is broken, and 0 as soon as it holds."""
    dual = alx.at_most(0.0, method=lagrangian(optax.sgd(0.5), restarts=True))
    close(multipliers(dual, [2, 1, -0.01, 1, 0, 4]), [1, 1.5, 0, 0.5, 0, 2])


def test_geco():
    """Rezende and Viola, 2018: the mean starts at the first violation, so it runs 2, 1.5, 0.125, 1."""
    dual = alx.at_most(0.0, method=multiplicative(optax.sgd(0.1), smoothing=0.75), multiplier_init=2.0)
    close(multipliers(dual, [2, 0, -4, 3.625]), 2 * np.exp([0.2, 0.35, 0.3625, 0.4625]))


def test_the_adaptive_kl_controller():
    """Ziegler et al., 2019: β ← β·(1 + 0.1·clip(KL / 6 − 1, ±0.2)), so by 1.02, 1.01, 0.98 and 0.995."""
    steps = optax.chain(optax.clip(0.2 * 6), optax.sgd(0.1 / 6), optax.stateless(lambda step, _: jnp.log1p(step)))
    dual = alx.at_most(6.0, method=multiplicative(steps), multiplier_init=0.2)
    close(multipliers(dual, np.array([12, 6.6, 1, 5.7]) - 6), [0.204, 0.20604, 0.2019192, 0.2009096])


def test_sacs_temperature():
    """PyTorch's Adam on −log α·(log π + target), from α = 1, with a target entropy of −1."""
    dual = alx.at_least(-1.0, method=multiplicative(optax.adam(0.1)))
    entropies = np.array([-2, 0, 2, 0, -0.5, -3, -1.5])
    from_torch = [1.105171, 1.09937, 1.03584, 0.972142, 0.914711, 0.896945, 0.887349]
    close(multipliers(dual, -1 - entropies), from_torch, 1e-5)


def test_a_multiplicative_rule_neither_sticks_at_zero_nor_overflows_its_limits():
    free = alx.at_most(0.0, method=multiplicative(optax.sgd(1.0)))
    assert multipliers(free, [-200, 50, 50])[-1] > 1
    limited = alx.at_most(0.0, method=multiplicative(optax.sgd(1.0), min_multiplier=0.1, max_multiplier=10))
    close(multipliers(limited, [-200, 1, 200]), [0.1, 0.1 * np.e, 10])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nu_pi(start="SGD"), "start must be one of"),
        (lambda: multiplicative(min_multiplier=2, max_multiplier=1), "at most max_multiplier"),
        (lambda: multiplicative(smoothing=1), "smoothing must be below 1"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def smooth(x):
    return x + 0.1 * (x - 0.5) ** 2


def gradient_at(x, dual):
    def objective(x):
        penalty, violation = alx.penalty(dual, smooth(x))
        return jnp.sum((x - 1) ** 2) / 2 + penalty, violation

    return jax.grad(objective, has_aux=True)(x)


def simultaneous(descend, x, opt_state, dual):
    gradient, violation = gradient_at(x, dual)
    return *descend(x, opt_state, gradient), alx.observe(dual, violation)[0]


def extragradient(descend, x, opt_state, dual):
    x_ahead, opt_state, ahead = simultaneous(descend, x, opt_state, dual)
    gradient, violation = gradient_at(x_ahead, ahead)
    return *descend(x, opt_state, gradient), alx.observe(ahead.replace(multiplier=dual.multiplier), violation)[0]


def train(scheme, optimizer, method):
    """x and λ after 20 steps."""

    def descend(x, opt_state, gradient):
        with jax.numpy_dtype_promotion("standard"):  # Optax's Adam needs it.
            update, opt_state = optimizer.update(gradient, opt_state)
        return x + update, opt_state

    x = jnp.array([2.0, -1.0, 0.5])
    start = x, optimizer.init(x), alx.at_most(0.5, shape=3, method=method)
    x, _, dual = jax.lax.fori_loop(0, 20, lambda _, state: scheme(descend, *state), start)
    return jnp.stack([x, dual.multiplier])


def test_extragradient_is_coopers():
    with_sgd = train(extragradient, optax.sgd(0.1), lagrangian(optax.sgd(0.3)))
    close(with_sgd, [[0.14243, 0.65776, 0.49512], [0.63911, 0.18899, 0.62597]], 1e-5)
    with_adam = train(extragradient, optax.adam(0.1), lagrangian(optax.adam(0.1)))
    close(with_adam, [[0.11161, 0.65995, 0.11048], [1.315, 0.0, 0.43025]], 1e-4)


def test_rho_grows_as_in_cooper():
    multiplied = train(simultaneous, optax.sgd(0.1), phr(1.0, 0.3, growth=1.1, shrinkage=None, reset_growth=True))
    close(multiplied, [[0.32257, 0.64115, 0.50815], [0.56983, 0.20297, 0.45528]], 1e-5)
    added = train(simultaneous, optax.sgd(0.1), phr(1.0, 0.3, growth=lambda rho: rho + 0.2, shrinkage=None))
    close(added, [[0.37617, 0.62931, 0.51398], [0.75751, 0.1972, 0.43371]], 1e-5)


def saved_kinds():
    """Fresh states, and a step for them. The saved file depends on this: add kinds in a new file."""
    duals = {
        "nu_pi": alx.equal_to(0.0, shape=2, method=nu_pi(1.0, 0.1, smoothing=0.5)),
        "multiplicative": alx.between(0.0, 1.0, shape=2, method=multiplicative(optax.adam(0.1), smoothing=0.5)),
        "restarts": alx.at_most(0.0, shape=2, method=lagrangian(optax.sgd(0.1, momentum=0.5), restarts=True)),
        "phr": alx.at_most(0.0, shape=2, method=phr(growth=2, shrinkage=None, reset_growth=True)),
    }

    @jax.jit
    def step(duals, value):
        values = dict.fromkeys(duals, value * jnp.array([1.0, -1.0]))
        return alx.observe(duals, alx.penalty(duals, values)[1])[0]

    return duals, step


@pytest.mark.slow
def test_a_saved_state_trains_on():
    """The file holds `saved_kinds` after the first five `VIOLATIONS`, written by `flax.serialization.to_bytes`."""
    unbroken, step = saved_kinds()
    resumed = serialization.from_bytes(unbroken, SAVED.read_bytes())
    for value in VIOLATIONS[:5]:
        unbroken = step(unbroken, float(value))
    for value in VIOLATIONS[5:]:
        unbroken, resumed = step(unbroken, float(value)), step(resumed, float(value))
    for name, dual in unbroken.items():
        close((resumed[name].multiplier, resumed[name].memory), (dual.multiplier, dual.memory), 1e-5)
