"""States that have seen given readings, made with one compilation for each shape."""

import jax
import jax.numpy as jnp
import numpy as np

import alx

BLOCK = 50


class Scripted(alx.methods.Method):
    """Leaves λ where the test puts it."""

    def update(self, multiplier, memory, feedback):
        return multiplier, memory


@jax.jit
def _observe(dual, block):
    def step(dual, entry):
        value, weight, multiplier, loss = entry
        dual = dual.replace(multiplier=multiplier)
        return alx.observe(dual, alx.penalty(dual, alx.Measurement(value, weight=weight))[1], loss=loss)[0], None

    return jax.lax.scan(step, dual, block)[0]


def seen(values, bound=1.0, *, make=alx.at_most, multiplier=0.0, loss=0.0, weight=1.0, **settings):
    """A state after these values, with the λ and the loss of each step."""
    values = np.asarray(values, np.float32)
    dual = make(*np.atleast_1d(bound), shape=values.shape[1:], method=Scripted(**settings))
    columns = [np.broadcast_to(np.asarray(x, np.float32), len(values)) for x in (weight, multiplier, loss)]
    spare = -len(values) % BLOCK  # Steps of weight 0, which leave no trace.
    columns = [np.concatenate([np.zeros((spare, *x.shape[1:]), x.dtype), x]) for x in (values, *columns)]
    for start in range(0, len(columns[0]), BLOCK):
        dual = _observe(dual, [jnp.asarray(x[start : start + BLOCK]) for x in columns])
    return dual


def verdict(dual, **options):
    return alx.report(dual, **options).constraints["constraint"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)
