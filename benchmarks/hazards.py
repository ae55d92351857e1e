"""Inputs that can mislead a self-tuning rule, on one problem whose answer is known.

The problem is to minimise ½|w − a|² with |a| = 2, subject to |w|² ≤ 1. There |w|² = 1 and λ = 0.5.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import alx
from benchmarks.jobs.training import with_gradients, with_no_loss, with_values_only

PATHS = {"gradients": with_gradients, "values": with_values_only, "no loss": with_no_loss}
STEPS = 6000
STEP = np.arange(STEPS)


def decaying(rate=0.01, steps=STEPS, after=0):
    return rate * (1 + np.cos(np.pi * np.clip((STEP - after) / steps, 0, 1))) / 2 * (after <= STEP)


class Setting(NamedTuple):
    """The loss is loss_scale·½|w − a|² + offset, and the value scale·(|w|² + shift − 1), to be at most 0."""

    shift: Any = 0.0  # At each step.
    rate: Any = decaying()
    adam: bool = True
    start: float = 0.0  # |w|, along a.
    pull: float = 2.0  # |a|.
    loss_scale: float = 1.0
    offset: float = 0.0
    scale: float = 1.0


def run(path, setting):
    """|w|² and λ after each step, in the first units."""
    direction, adam = jnp.array([0.6, 0.8]), optax.scale_by_adam()

    def terms(w, shift):
        loss = setting.loss_scale * jnp.sum((w - setting.pull * direction) ** 2) / 2 + setting.offset
        return loss, setting.scale * (w @ w + shift - 1)

    def step(carry, inputs):
        (w, moments, dual), (shift, rate) = carry, inputs
        gradient, dual, _ = path(terms, w, dual, shift)
        with jax.numpy_dtype_promotion("standard"):
            normalised, moments = adam.update(gradient, moments)
        w -= rate * jnp.where(setting.adam, normalised, gradient / setting.loss_scale)
        return (w, moments, dual), (w @ w, dual.multiplier * setting.scale / setting.loss_scale)

    w = setting.start * direction
    inputs = [jnp.broadcast_to(jnp.asarray(x, float), STEPS) for x in (setting.shift, setting.rate)]
    return jax.lax.scan(step, (w, adam.init(w), alx.at_most(0.0)), inputs)[1]


def arrays(setting):
    """One type for every setting, so that `run` compiles once."""
    setting = setting._replace(shift=np.broadcast_to(setting.shift, STEPS), rate=np.broadcast_to(setting.rate, STEPS))
    return Setting(*(np.asarray(x, bool if isinstance(x, bool) else np.float32) for x in setting))


class Hazard(NamedTuple):
    setting: Setting
    is_right: Callable  # (|w|² at each step, λ at each step) -> bool


def ends_at(value, within):
    return lambda g, multiplier: abs(g[-1] - value) <= within


def converges(g, multiplier):
    return abs(g[-500:] - 1).max() < 1e-3 and abs(multiplier[-1] - 0.5) < 5e-3


def is_not_wound_up(g, multiplier):
    return g[-1] < 0.1 and multiplier[-1000:].mean() < 5 * multiplier[2000:3000].mean()


def noise(seed):
    return np.random.default_rng(seed)


GAUSSIAN = noise(0).normal(size=STEPS)
RARE = 10 * ((noise(1).uniform(size=STEPS) < 0.01) - 0.01)
PARETO = noise(2).pareto(2.0, STEPS) / 2
PARETO -= PARETO.mean()  # Its variance is infinite, so a sample's mean is far from the true one.

# Under noise σ, the mean of the 2,000 or so steps that count is off by about σ / 45. Thrice that may pass.
HAZARDS = {
    "plain, Adam": Hazard(Setting(), converges),
    "plain, SGD": Hazard(Setting(adam=False, rate=0.01), converges),
    "Adam at a constant rate": Hazard(Setting(rate=0.01), converges),
    "a bound of 10⁶ for 1,000 steps": Hazard(Setting(shift=-1e6 * (STEP < 1000)), ends_at(1, 0.02)),
    "a first reading of 10⁶": Hazard(Setting(shift=1e6 * (STEP == 0)), ends_at(1, 0.01)),
    "five readings of 10⁶": Hazard(Setting(shift=1e6 * (abs(STEP - 1002) <= 2)), ends_at(1, 0.01)),
    "noise, and 10⁶ added to the loss": Hazard(Setting(0.2 * GAUSSIAN, offset=1e6), ends_at(1, 0.015)),
    "the same under SGD": Hazard(Setting(0.2 * GAUSSIAN, offset=1e6, adam=False), ends_at(1, 0.015)),
    "an impossible bound for 2,000 steps": Hazard(
        Setting(shift=2.0 * (STEP < 2000), rate=decaying(steps=4000)), ends_at(1, 0.05)
    ),
    "the constraint times 10⁻¹⁰": Hazard(Setting(scale=1e-10), converges),
    "the constraint times 10¹⁰, and the loss times 10⁴": Hazard(Setting(scale=1e10, loss_scale=1e4), converges),
    "events of probability 1%": Hazard(Setting(RARE), ends_at(1, 3 * RARE.std() / 45)),
    "Pareto tails": Hazard(Setting(PARETO), ends_at(1, 3 * PARETO.std() / 45)),
    "slack, under noise": Hazard(
        Setting(GAUSSIAN, 0.01, adam=False, pull=0.8), lambda g, _: abs(g[2000:].mean() - 0.64) < 0.03
    ),
    "infeasible and noisy, under SGD": Hazard(  # The least |w|² is 0, and the loss alone would make it 4.
        Setting(2 + GAUSSIAN / 2, 0.01, adam=False), lambda g, _: np.isfinite(g).all() and np.median(g[1000:]) < 0.2
    ),
    "the same, with more noise and a rate of 0.1": Hazard(
        Setting(2 + 2 * GAUSSIAN, 0.1, adam=False), lambda g, _: np.isfinite(g).all() and np.median(g[1000:]) < 0.5
    ),
    "an impossible bound throughout": Hazard(Setting(shift=2.0), is_not_wound_up),
    "the same, under noise": Hazard(Setting(shift=1.3 + GAUSSIAN / 2), is_not_wound_up),
    "far inside after a start outside, under noise": Hazard(
        Setting(0.03 * GAUSSIAN, start=3.0, pull=0.5), lambda g, _: abs(g[2000:].mean() - 0.25) < 0.005
    ),
    "a tight bound that is tightened late": Hazard(
        Setting(shift=0.99 + 0.002 * (STEP >= 5000), rate=0.01, adam=False),
        lambda g, _: abs(g[4000:5000] - 0.01).max() < 1e-4 and abs(g[5500:] - 0.008).max() < 1e-4,
    ),
    "a bound that falls once the loss is at its minimum": Hazard(
        Setting(shift=-4 * np.clip(2 - STEP / 1000, 0, 1), rate=0.05, adam=False),
        lambda g, _: abs(g[1750] - 2) < 0.2 and abs(g[-1] - 1) < 1e-3,
    ),
    "SGD at a high rate": Hazard(Setting(adam=False, rate=0.1), lambda g, _: abs(g[1000:] - 1).max() < 1e-3),
    "a rate of 0 for 500 steps": Hazard(Setting(rate=decaying(steps=1500, after=500), start=3.0), ends_at(1, 0.02)),
    "a rate of 0 throughout": Hazard(
        Setting(rate=0.0, start=3.0), lambda _, multiplier: multiplier[-1] <= 1.2 * multiplier[STEPS // 2]
    ),
    "a start 1,000 times too far": Hazard(
        Setting(rate=0.01, adam=False, start=1000.0), lambda g, _: abs(g[2000:] - 1).max() < 1e-3
    ),
    "a far start": Hazard(Setting(start=10.0), lambda g, _: g.min() > 0.5 and abs(g[-1] - 1) < 0.01),
    "a start on the bound, with a warm-up": Hazard(
        Setting(rate=0.01 * np.minimum(STEP / 200, 1), adam=False, start=1 + 1e-7),
        lambda g, multiplier: abs(g - 1).max() < 0.5 and converges(g, multiplier),
    ),
    "a start at the loss's minimum": Hazard(Setting(start=2.0, loss_scale=100.0), converges),
}
