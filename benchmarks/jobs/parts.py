"""Networks, data and optimizers that several jobs use."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets


def layers(key, sizes, last=1.0):
    """(weights, biases) for each layer of an MLP. `last` scales the output layer."""
    gains = [1.0] * (len(sizes) - 2) + [last]
    shapes = list(itertools.pairwise(sizes))
    # One draw for all layers: each call of the generator takes a while to compile.
    ends = np.cumsum([m * n for m, n in shapes])
    parts = jnp.split(jax.random.normal(key, (ends[-1],)), ends[:-1])
    return [
        (gain * part.reshape(m, n) / m**0.5, jnp.zeros(n))
        for part, (m, n), gain in zip(parts, shapes, gains, strict=True)
    ]


def dense(layer, x):
    return x @ layer[0] + jnp.expand_dims(layer[1], range(x.ndim - 1))


def mlp(params, x, activation=jnp.tanh):
    for layer in params[:-1]:
        x = activation(dense(layer, x))
    return dense(params[-1], x)


@functools.cache
def digits():
    """Shuffled pixels in [0, 1] and labels, as (1,300 rows to train on, 497 to test on)."""
    x, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    x, y = (x[order] / 16).astype(np.float32), y[order].astype(np.int32)
    return (x[:1300], y[:1300]), (x[1300:], y[1300:])


def minibatch(key, arrays, size):
    rows = (jax.random.uniform(key, (size,)) * len(arrays[0])).astype(jnp.int32)
    return tuple(jnp.asarray(array)[rows] for array in arrays)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))


def decaying_adam(rate, steps):
    return optax.adam(optax.cosine_decay_schedule(rate, steps))
