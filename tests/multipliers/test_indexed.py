import jax
import numpy as np
import optax
import pytest

import alx
from tests.helpers import close


@pytest.mark.parametrize("size", [1, 2, 37])
def test_repeated_rows_are_averaged_as_numpy_averages_them(size):
    """Cooper sums them, as docs/methods.md says."""
    random = np.random.default_rng(size)
    index, values = random.integers(5, size=size), random.normal(size=size)
    counts = np.bincount(index, minlength=5)
    dual = alx.equal_to(0.0, shape=5, method=alx.methods.lagrangian(optax.sgd(1.0)), multiplier_init=2.0)
    step = jax.jit(alx.value_and_grad(lambda values: (0.0, alx.Measurement(values, index=index))))
    _, gradient, dual = step(values, dual)
    close(dual.multiplier, 2 + np.bincount(index, values, 5) / np.maximum(counts, 1))
    close(gradient, 2 / counts[index])


def test_a_waiting_row_at_the_end_of_a_large_state_is_updated_once():
    """Every update fails here, so `skipped` counts the rows that were updated."""
    dual = alx.at_most(0.0, shape=5000, method=alx.methods.lagrangian(optax.scale(np.nan), update_examples=2))
    for row in (4999, 0):
        dual, _ = alx.observe(dual, alx.Measurement([1.0], index=[row]))
    assert dual.skipped == 2
