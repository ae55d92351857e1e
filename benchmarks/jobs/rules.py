"""The baselines: a plain augmented Lagrangian, and the rules that each field uses."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax

import alx
from alx import methods


class Baseline(NamedTuple):
    make: Callable  # (bound, *settings) -> (method, first λ)
    settings: dict  # name -> the power of ten at which the search starts

    def duals(self, job, settings):
        def state(kind, bound):
            method, first = self.make(bound, *settings)
            return getattr(alx, kind)(bound, method=method, multiplier_init=first)

        return {name: state(*constraint) for name, constraint in job.bounds.items()}


def kl_controller(target, rate):
    """λ ← λ·(1 + rate·clip(v / target, ±0.2))."""
    as_logarithm = optax.stateless(lambda step, _: jnp.log1p(step))
    return methods.multiplicative(optax.chain(optax.clip(0.2 * target), optax.sgd(rate / target), as_logarithm))


BASELINES = {
    "augmented": Baseline(lambda _, rho, step: (methods.phr(rho, rho * step), 0.0), {"rho": 0, "step / rho": -2}),
    "fixed penalty": Baseline(lambda _, rho: (methods.phr(rho, 0.0), 0.0), {"rho": 0}),
    "PID": Baseline(lambda _, kp, ki: (methods.pid(kp, kp * ki), 0.0), {"kp": 0, "ki / kp": -2}),
    "nuPI": Baseline(lambda _, kp, ki: (methods.nu_pi(kp, kp * ki), 0.0), {"kp": 0, "ki / kp": -2}),
    "ascent": Baseline(lambda _, step, first: (methods.lagrangian(optax.sgd(step)), first), {"step": -2, "first": -1}),
    "restarts": Baseline(
        lambda _, step, first: (methods.lagrangian(optax.sgd(step), restarts=True), first), {"step": -2, "first": -1}
    ),
    "GECO": Baseline(
        lambda _, rate, first: (methods.multiplicative(optax.sgd(rate), smoothing=0.99), first),
        {"rate": -3, "first": 0},
    ),
    "SAC": Baseline(lambda _, rate, first: (methods.multiplicative(optax.adam(rate)), first), {"rate": -3, "first": 0}),
    "KL controller": Baseline(
        lambda bound, rate, first: (kl_controller(bound, rate), first), {"rate": -1, "first": -1}
    ),
}
