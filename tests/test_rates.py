import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics

import alx
from alx import rates
from tests.helpers import MODES, close, feed, minimize, on_replicas

random = np.random.default_rng(0)
LOGITS, LABELS, GROUPS = random.normal(size=200), random.integers(2, size=200), random.integers(3, size=200)
REFERENCE = {
    rates.positive_rate: lambda y, p: p.mean(),
    rates.error_rate: metrics.zero_one_loss,
    rates.true_positive_rate: metrics.recall_score,
    rates.false_positive_rate: lambda y, p: 1 - metrics.recall_score(y, p, pos_label=0),
    rates.precision: metrics.precision_score,
}


def by_group(rate):
    return np.array([REFERENCE[rate](LABELS[g == GROUPS], LOGITS[g == GROUPS] > 0) for g in range(3)])


@pytest.mark.parametrize("rate", REFERENCE)
def test_rates_match_scikit_learn(rate):
    data = (LOGITS,) if rate is rates.positive_rate else (LOGITS, LABELS)
    close(rate(*data).value, REFERENCE[rate](LABELS, LOGITS > 0))
    close(rate(*data, GROUPS, num_groups=3).value, by_group(rate))
    close(rate(1e4 * data[0], *data[1:]).surrogate, rate(*data).value, 1e-3)
    batches = [rate(*(array[i : i + 7] for array in data)) for i in range(0, 196, 7)]
    pooled = np.average([b.value for b in batches], weights=[b.weight for b in batches])
    close(rate(*(array[:196] for array in data)).value, pooled)


def test_gaps_match_scikit_learn():
    def gaps(rate):
        return [b - a for a, b in itertools.combinations(by_group(rate), 2)]

    close(rates.demographic_parity(LOGITS, GROUPS, num_groups=3).value, gaps(rates.positive_rate))
    close(rates.equal_opportunity(LOGITS, LABELS, GROUPS, num_groups=3).value, gaps(rates.recall))
    odds = rates.equalized_odds(LOGITS, LABELS, GROUPS, num_groups=3)
    close(odds.value, [gaps(rates.recall), gaps(rates.false_positive_rate)])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float64, jnp.bfloat16])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_dtypes_and_columns_do_not_matter(dtype, wrap):
    clean = rates.equalized_odds(LOGITS, LABELS, GROUPS % 2)
    close(
        wrap(rates.equalized_odds)(LOGITS[:, None], LABELS.astype(dtype), (GROUPS % 2).astype(dtype)[:, None]),
        clean,
    )


def test_padding_is_not_looked_at():
    def measure(logits):
        return rates.precision(
            logits, np.append(LABELS, -1), np.append(GROUPS, 9), num_groups=3, mask=np.arange(201) < 200
        )

    logits = np.append(LOGITS, np.nan)
    close(measure(logits), rates.precision(LOGITS, LABELS, GROUPS, num_groups=3))
    assert np.isfinite(jax.grad(lambda x: measure(x).surrogate.sum())(logits)).all()


def test_an_absent_group_is_left_alone():
    dual = alx.between(-0.01, 0.01, shape=3, method=alx.methods.phr())

    def term(logits):
        return alx.penalty(dual, rates.demographic_parity(logits, [0, 1], num_groups=3))

    gradient, violation = jax.grad(term, has_aux=True)(jnp.array([-1.0, 1.0]))
    assert np.isfinite(gradient).all() and gradient[1] > 0
    after = feed(dual, [violation])
    assert after.multiplier[0] > 0 and after.skipped == 0
    np.testing.assert_array_equal(after.ledger[1:], dual.ledger[1:])


def test_precision_is_pooled_over_batches():
    dual = alx.init(0.0, penalty_coefficient=1.0)
    batches = [rates.precision([1.0], [1]), rates.precision(np.ones(9), np.arange(9) == 0)]
    close(feed(dual, [alx.penalty(dual, batch)[1] for batch in batches], update_examples=2).multiplier, 0.2)


def test_the_hard_gap_is_held_on_minibatches():
    groups = np.arange(4000) % 2
    score = np.random.default_rng(1).normal(size=4000) + groups

    def gap(shift, rows):
        return rates.demographic_parity(jnp.asarray(score)[rows] - shift * (rows % 2), rows % 2)

    def problem(shift, rows):
        return shift**2, gap(shift, rows)

    batches = np.random.default_rng(2).integers(4000, size=(6000, 256))
    path, _ = minimize(problem, 0.0, alx.between(-0.1, 0.1), optax.sgd(0.01), 0, inputs=batches)
    whole = gap(path[3000:].mean(), np.arange(4000))
    assert abs(whole.value - 0.1) < 0.005 < abs(whole.surrogate - 0.1)


@pytest.mark.parametrize("mode", MODES)
def test_gaps_and_gradients_pool_exactly_over_replicas(mode):
    def measure(scale, batch, axis_name="batch"):
        def term(scale):
            odds = rates.equalized_odds(scale * batch[0], *batch[1:], num_groups=3, axis_name=axis_name)
            term, violation = alx.penalty(alx.at_most(0, shape=(2, 3), multiplier_init=1), odds, axis_name=axis_name)
            return term, (violation.value, violation.weight)

        gradient, measured = jax.grad(term, has_aux=True)(scale)
        return jax.lax.pmean(gradient, axis_name) if axis_name else gradient, measured

    batch = tuple(array[np.argsort(GROUPS)] for array in (LOGITS, LABELS, GROUPS))  # Most shards lack a group.
    close(on_replicas(mode, measure, 1.0, batch), measure(1.0, batch, None))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rates.error_rate(np.ones((3, 2)), [0, 1, 0]), r"logits.*\(3, 2\).*logits\[:, 1\]"),
        (
            lambda: rates.error_rate([1.0, 2.0], [-1, 1]),
            "labels must be whole numbers from 0 to 1, but got -1",
        ),
        (lambda: rates.error_rate([1.0, 2.0], [0.3, 1]), "labels must be whole"),
        (lambda: rates.error_rate([1.0, 2.0], np.eye(2)), r"labels must have shape \(2,\)"),
        (lambda: rates.demographic_parity([1.0, 2.0], [0, 2]), "groups.*set num_groups"),
        (lambda: rates.demographic_parity([1.0, 2.0], None), "groups is None"),
        (lambda: rates.positive_rate([1.0, 2.0], mask=[0.5, 1]), "mask must be whole"),
        (lambda: rates.positive_rate(np.array([True])), "logits holds bools"),
    ],
)
def test_ambiguous_input_is_refused_by_name(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("rate", [rates.precision, rates.equal_opportunity])
@pytest.mark.parametrize("bad", [{"logits": [1, np.nan, 1]}, {"labels": [1, -1, 1]}, {"groups": [0, 2, 1]}])
def test_traced_bad_input_makes_the_penalty_nan(rate, bad):
    arguments = {"logits": [1.0, 1.0, 1.0], "labels": [1, 1, 1], "groups": [0, 1, 1]} | bad
    measured = jax.jit(rate)(**{name: jnp.array(values) for name, values in arguments.items()})
    assert np.isnan(alx.penalty(alx.at_most(1, shape=measured.value.shape), measured)[0])
