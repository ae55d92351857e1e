import jax
import jax.numpy as jnp
import numpy as np
import pytest

import alx
from alx import Measurement, rates
from tests.helpers import close

random = np.random.default_rng(0)
GROUPS = np.sort(random.integers(3, size=300))  # Most batches lack a group.
DATA = random.normal(size=300), random.integers(2, size=300), GROUPS, random.uniform(0.5, 2, 300)
BATCHES = [[column[start : start + 100] for column in DATA] for start in (0, 100, 200)]


def measure(scale, logits, labels, groups, weights):
    options = {"names": ["a", "b", "c"], "weights": weights}
    return {
        "odds": rates.equalized_odds(scale * logits, labels, groups, **options),
        "size": jax.tree.map(lambda x: 3 * x, alx.mean(scale * logits + groups.astype(float), weights=weights)),
    }


@pytest.mark.slow
def test_batches_pool_to_the_values_intervals_and_gradients_of_all_the_rows():
    def both(scale):
        return measure(scale, *DATA), alx.pool(measure(scale, *batch) for batch in BATCHES)

    (whole, pooled), slopes = jax.jit(lambda scale: jax.jvp(both, (scale,), (1.0,)))(1.0)
    for name, expected in whole.items():
        close((pooled[name].value, pooled[name].weight), (expected.value, expected.weight), 1e-5)
        close(alx.interval(pooled[name], 0.05), alx.interval(expected, 0.05), 1e-5)
    assert pooled["odds"].names == whole["odds"].names
    close(pooled["odds"].predicted, whole["odds"].predicted)
    close(*[(slope["odds"].surrogate, slope["size"].value) for slope in slopes], 1e-5)


def test_a_weighted_value_is_averaged_by_its_weight():
    def pooled(x):
        return alx.pool(Measurement(v, weight=w, standard_error=4.0) for v, w in [(x, 3), (5.0, 1), (np.nan, 0)])

    close((pooled(1.0).value, pooled(1.0).weight, pooled(1.0).standard_error), (2, 4, np.hypot(3, 1)))
    close(jax.grad(lambda x: pooled(x).value)(1.0), 0.75)


def test_indexed_rows_and_samples_are_concatenated():
    rows = alx.pool([Measurement([1.0, 2.0], index=[2, 0]), Measurement(9.0, index=1)])
    close((rows.value, rows.index), (np.array([1, 2, 9]), np.array([2, 0, 1])))
    assert alx.report(alx.at_most(5.0, shape=3), rows).constraints["constraint"].index == (1,)
    close(alx.pool(Measurement(jnp.array(x), features=()) for x in ([1.0, 2.0], [3.0])).value, [1, 2, 3])


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (lambda: [{"worst": 1.0}, {"worst": 4.0}], r"measurements\[worst\] is a plain value.*maximum"),
        (lambda: [Measurement(1.0), Measurement(4.0)], "plain value"),
        (lambda: [alx.mean([1.0, 2.0]).replace(value=3.0)], "changed with replace"),
        (lambda: [alx.mean([1.0, 2.0], [0, 1], names=list(names)) for names in ("ab", "ac")], "same names="),
        (lambda: iter([]), "is empty"),
        (lambda: {"size": alx.mean([1.0, 2.0])}, "one entry for each batch"),
    ],
)
def test_what_cannot_be_pooled_is_refused(batches, message):
    with pytest.raises((ValueError, TypeError), match=message):
        alx.pool(batches())
