"""The report names the setting of `auto` to try, and the setting helps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from alx.methods import auto
from tests.helpers import feed_many, minimize, p1


def findings_of(dual):
    return " ".join(alx.report(dual).findings)


def test_during_the_approach_the_bound_is_said_to_be_still_tightened():
    def after(steps):
        dual = alx.between(0.0, 1.0, method=auto(approach_steps=1000))
        violation = 2 * (1 - np.arange(steps) / 1000).clip(0) ** 2
        return findings_of(feed_many(dual, np.stack([-1 - violation, violation], -1))[0])

    assert "still being tightened" in after(500) and "approach_steps=250" in after(500)
    assert "stays outside" not in after(500) and not after(1500)


def test_on_values_alone_an_unmet_bound_recommends_gradients_even_under_a_network():
    method = alx.methods.network(lambda slope, x: slope * x, 0.0, size=auto(gain=2.0, approach_steps=0))
    dual, _ = feed_many(
        alx.at_most(1.0, method=method), alx.Measurement(jnp.ones((300, 4)), features=jnp.ones((300, 4)))
    )
    assert "alx.value_and_grad" in findings_of(dual) and "gain=6" in findings_of(dual)
    assert "auto" not in findings_of(feed_many(alx.at_most(1.0, method=alx.methods.pid()), jnp.ones(300))[0])


@pytest.mark.slow
def test_a_multiplier_at_its_ceiling_is_named_and_a_greater_gain_meets_the_bound():
    @jax.jit
    def train(gain):
        return minimize(p1, 0.0, alx.at_most(1.0, method=auto(gain)), optax.sgd(0.05), 2000, path="gradients")[1]

    assert "held back by auto's ceiling" in findings_of(train(0.01)) and "gain=0.03" in findings_of(train(0.01))
    assert alx.report(train(1.0)).feasible and not findings_of(train(1.0))


@pytest.mark.slow
def test_there_is_no_advice_about_auto_under_lbfgs():
    """The method of multipliers takes its place there."""
    tx = alx.constrained(optax.lbfgs(), lambda x: x**2 + 1, alx.at_most(0.0))

    def loss(x):
        return p1(x, None)[0]

    def step(carry, _):
        x, state = carry
        value, gradient = jax.value_and_grad(loss)(x)
        update, state = tx.update(gradient, state, x, value=value, grad=gradient, value_fn=loss)
        return (x + update, state), None

    start = jnp.ones(())
    (_, state), _ = jax.lax.scan(step, (start, tx.init(start)), length=400)
    assert "stays outside" in findings_of(state) and "auto" not in findings_of(state)
