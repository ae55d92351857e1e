"""The baselines, each with two settings to tune."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

import alx


class Baseline(NamedTuple):
    make: Callable  # (first setting, second setting, bound) -> arguments of `alx.at_most` and its kin
    settings: tuple[str, ...]
    centre: tuple[float, ...]  # Powers of ten at which the search starts.


class Geco(alx.methods.Method):
    rate: jax.Array = 0.0

    def init(self, multiplier, equality):
        return jnp.zeros_like(multiplier)

    def update(self, multiplier, mean, feedback):
        mean = jnp.where(feedback.updates > 0, 0.99 * mean + 0.01 * feedback.violation, feedback.violation)
        return multiplier * jnp.exp(self.rate * mean), mean


class Controller(alx.methods.Method):
    rate: jax.Array = 0.0

    def update(self, multiplier, memory, feedback):
        return multiplier * (1 + self.rate * jnp.clip(feedback.violation / feedback.bound, -0.2, 0.2)), memory


BASELINES = {
    "augmented": Baseline(lambda rho, step: {"method": alx.methods.phr(rho, rho * step)}, ("ρ", "step / ρ"), (0, -2)),
    "PID": Baseline(lambda kp, ki: {"method": alx.methods.pid(kp, kp * ki)}, ("kp", "ki / kp"), (0, -2)),
    "ascent": Baseline(
        lambda step, start: {"method": alx.methods.pid(0.0, step), "multiplier_init": start},
        ("step", "first λ"),
        (-2, -1),
    ),
    "fixed penalty": Baseline(lambda rho: {"method": alx.methods.phr(rho, 0.0)}, ("ρ",), (0,)),
    "GECO": Baseline(
        lambda rate, start: {"method": Geco(rate), "multiplier_init": start}, ("rate", "first λ"), (-3, 0)
    ),
    "KL controller": Baseline(
        lambda rate, start: {"method": Controller(rate), "multiplier_init": start}, ("rate", "first λ"), (-1, -1)
    ),
}
