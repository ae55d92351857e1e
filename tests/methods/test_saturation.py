"""A policy that is nearly certain of its actions no longer answers to λ, so λ has to reach its price before that."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests.helpers import minimize

STRETCHES, TRIPS, STEPS, BUDGET = 16, 128, 1000, 0.75
PLACE, SPEEDS = np.arange(STRETCHES), np.arange(1, 6)
ROUGHNESS = 0.05 + 0.9 * np.exp(-((PLACE - 5) ** 2) / 4) + 0.5 * np.exp(-((PLACE - 12) ** 2) / 4)
RISK = np.outer(ROUGHNESS, (SPEEDS / 5) ** 2)
NEXT = np.clip(np.arange(5)[:, None] + np.array([[-1, 0, 1]]), 0, 4)  # The gear, by the last gear and the action.


def trips(logits, key):
    def move(gear, stretch):
        logits, risk, (choice, luck) = stretch
        action = jax.random.categorical(choice, logits[gear])
        new = jnp.asarray(NEXT)[gear, action]
        return new, (gear, action, jnp.asarray(1 / SPEEDS)[new], jax.random.bernoulli(luck, risk[new]).astype(float))

    return jax.lax.scan(move, jnp.zeros(TRIPS, int), (logits, RISK, jax.random.split(key, (STRETCHES, 2))))[1]


def terms(logits, key):
    gear, action, *outcomes = trips(logits, key)
    log_p = jax.nn.log_softmax(logits)[PLACE[:, None], gear, action]

    def reinforce(outcome):
        to_go = jnp.cumsum(outcome[::-1], 0)[::-1]
        advantage = to_go - to_go.mean(1, keepdims=True)
        return alx.Measurement(to_go[0].mean(), surrogate=jnp.mean(log_p * advantage, 1).sum())

    return tuple(map(reinforce, outcomes))


def train(seed):
    adam = optax.adam(optax.cosine_decay_schedule(0.05, STEPS, alpha=0.1))
    start, keys = np.zeros((STRETCHES, 5, 3)), jax.random.split(jax.random.key(seed), STEPS)
    logits, _ = minimize(terms, start, alx.at_most(BUDGET), adam, 0, path="gradients", inputs=keys)
    return jax.nn.softmax(logits[-1])


def expected_knocks(policy):
    gears, knocks = np.eye(5)[0], 0.0
    for chances, risk in zip(policy, RISK, strict=True):
        gears = np.bincount(NEXT.ravel(), (gears[:, None] * chances).ravel(), 5)
        knocks += gears @ risk
    return knocks


@pytest.mark.slow
def test_a_tight_budget_is_met_before_the_policy_saturates():
    run = jax.jit(train)
    assert np.median([expected_knocks(run(np.int32(seed))) for seed in range(5)]) == pytest.approx(BUDGET, rel=0.1)
