"""What a job is, and the same job in other units."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import alx


class Job(NamedTuple):
    init: Callable  # key -> params
    terms: Callable  # (params, batch) -> (loss, {name: value}). The loss or a value may be a Measurement.
    draw: Callable  # (key, params, step) -> batch: a minibatch or a rollout.
    bounds: dict  # name -> (name of the alx function, bound in the value's shape)
    optimizer: optax.GradientTransformation
    steps: int  # Draws.
    repeats: int  # Gradient steps on each draw.
    evaluate: Callable  # params -> (quality, lower is better; {name: true value})
    usual: str  # The field's usual rule, a key of `rules.BASELINES`.
    scale: float | None = None  # What a violation is a share of. None for the bound's size.
    path_counts: bool = False  # Whether the peak and the cumulative violation are held to marks.
    optimum: tuple | None = None  # A `problems.Optimum`, where SciPy certifies one.


def value_of(term):
    return term.value if isinstance(term, alx.Measurement) else term


def on_all(terms, batch):
    """An `evaluate` whose quality is the loss on one large batch."""

    def evaluate(params):
        loss, values = terms(params, batch)
        return value_of(loss), {name: value_of(value) for name, value in values.items()}

    return evaluate


def differentiable(term):
    """The term's value, with its surrogate's gradient."""
    if not isinstance(term, alx.Measurement):
        return term
    return jax.lax.stop_gradient(term.value - term.surrogate) + term.surrogate


def in_units(job, loss_scale, value_scale, offset):
    """The job with the loss loss_scale·(f + offset), and with values and bounds times value_scale.

    The optimizer is handed the gradient in the old units, so a rule that is free of units takes the same
    steps, under SGD and clipping too. `evaluate` stays in the old units.
    """

    def terms(params, batch):
        loss, values = job.terms(params, batch)
        loss = loss.replace(value=loss.value + offset) if isinstance(loss, alx.Measurement) else loss + offset
        return scaled(loss, loss_scale), {name: scaled(value, value_scale) for name, value in values.items()}

    def scaled(term, factor):
        if isinstance(term, alx.Measurement):
            return term.replace(value=factor * term.value, surrogate=factor * term.surrogate)
        return factor * term

    return job._replace(
        terms=terms,
        bounds={name: (kind, value_scale * jnp.asarray(bound)) for name, (kind, bound) in job.bounds.items()},
        optimizer=optax.chain(optax.scale(1 / loss_scale), job.optimizer),
    )
