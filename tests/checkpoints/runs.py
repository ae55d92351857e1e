"""The runs that `saved/format_2_runs.*` hold, as alx 0.2 saved them after `STEPS` steps. Saved files depend on them."""

import jax
import jax.numpy as jnp
import optax

import alx

STEPS = 600
TARGET = jnp.array([2.0, 4.0])
POINTS = jnp.linspace(0.0, 1.0, 8)
SGD = optax.sgd(0.02)


def linear(slope, points):
    return slope * points


def optimizers():
    """Each minimises ½|x − TARGET|²."""
    network = alx.methods.network(linear, 0.0)
    return {
        "rows": alx.constrained(SGD, lambda x: x, alx.at_most(1.0, shape=2)),
        "equality": alx.constrained(SGD, jnp.sum, alx.equal_to(1.0, method=alx.methods.auto(max_multiplier=50))),
        "scheduled": alx.constrained(SGD, lambda x: x[1], alx.between(0.0, optax.linear_schedule(3.0, 1.0, 300))),
        "network": alx.constrained(
            SGD, lambda x: alx.Measurement(x[1] * POINTS, features=POINTS), alx.at_most(1.0, method=network)
        ),
    }


def start(name):
    return jnp.zeros(2), optimizers()[name].init(jnp.zeros(2))


def train(name, carry, steps):
    """The last (x, opt_state), and x and λ after each step."""
    tx = optimizers()[name]

    def step(carry, _):
        x, state = carry
        update, state = tx.update(x - TARGET, state, x, value=jnp.sum((x - TARGET) ** 2) / 2)
        return (x + update, state), (x + update, state.duals.multiplier)

    return jax.lax.scan(step, carry, length=steps)


def stacked(observations=0):
    """Three states from vmap, each of which has observed its own violation this many times."""

    def one(bound):
        dual = alx.at_most(bound, shape=2, method=alx.methods.pid(0.0, 0.5))
        return jax.lax.fori_loop(0, observations, lambda _, dual: alx.observe(dual, jnp.full(2, bound))[0], dual)

    return jax.vmap(one)(jnp.array([1.0, 2.0, 3.0]))


def fresh():
    return {name: start(name) for name in optimizers()} | {"stacked": stacked()}
