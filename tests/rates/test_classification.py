import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import special
from sklearn import metrics

import alx
from alx import rates
from alx.measurement.measurement import one_class
from tests.helpers import close, feed, minimize

random = np.random.default_rng(0)
LOGITS, LABELS, GROUPS = random.normal(size=200), random.integers(2, size=200), random.integers(3, size=200)
SCORES, CLASSES, WEIGHTS = random.normal(size=(200, 4)), random.integers(4, size=200), random.exponential(size=200)
REFERENCE = {
    rates.positive_rate: lambda y, p, sample_weight=None: np.average(p, weights=sample_weight),
    rates.error_rate: metrics.zero_one_loss,
    rates.true_positive_rate: metrics.recall_score,
    rates.false_positive_rate: lambda y, p, **weights: 1 - metrics.recall_score(y, p, pos_label=0, **weights),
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


@pytest.mark.parametrize("rate", REFERENCE)
def test_weights_and_a_positive_class_among_many_match_scikit_learn(rate):
    data = (SCORES,) if rate is rates.positive_rate else (SCORES, CLASSES)
    expected = REFERENCE[rate](CLASSES == 2, SCORES.argmax(1) == 2, sample_weight=WEIGHTS)
    close(rate(*data, weights=WEIGHTS, positive_class=2).value, expected)


def test_errors_and_churn_among_many_classes_match_scikit_learn():
    predicted = SCORES.argmax(1)
    overall = rates.error_rate(SCORES, CLASSES)
    close(overall.value, metrics.zero_one_loss(CLASSES, predicted))
    close(overall.surrogate, 1 - special.softmax(SCORES, 1)[np.arange(200), CLASSES].mean())
    close(overall.predicted, np.bincount(predicted))
    by_class = jax.jit(lambda labels: rates.error_rate(SCORES, labels, groups=labels))(CLASSES)
    close(by_class.value, 1 - metrics.recall_score(CLASSES, predicted, average=None))
    assert by_class.names == ("class 0", "class 1", "class 2", "class 3")
    expected = [metrics.zero_one_loss(CLASSES[g == GROUPS], predicted[g == GROUPS]) for g in range(3)]
    close(rates.error_rate(SCORES, CLASSES, GROUPS, num_groups=3).value, expected)
    earlier = (SCORES + LOGITS[:, None] * np.arange(4)).argmax(1)
    close(rates.churn(SCORES, earlier).value, metrics.hamming_loss(earlier, predicted))


def test_two_columns_are_their_difference_and_a_class_may_be_ruled_out():
    expected = rates.recall(SCORES[:, 1] - SCORES[:, 0], LABELS)
    close(rates.recall(SCORES[:, :2], LABELS), expected.replace(logit_count=None))
    ruled_out = rates.recall(np.where(np.arange(4) < 2, SCORES, -np.inf), LABELS, positive_class=1)
    close((ruled_out.value, ruled_out.surrogate), (expected.value, expected.surrogate))


def test_groups_may_be_strings():
    names = ["north", "east", "south"]
    measured = rates.recall(LOGITS, LABELS, np.array(names, object)[GROUPS], names=names)
    close(measured.value, by_group(rates.recall))
    assert measured.names == tuple(names)


@pytest.mark.parametrize("positive", [">50K", "<=50K"])
def test_labels_may_be_strings(positive):
    labels = pd.Series(np.where(LABELS, positive, "other"))
    expected = metrics.recall_score(LABELS, LOGITS > 0)
    close(rates.recall(LOGITS, labels, positive_class=positive).value, expected)
    recall = jax.jit(lambda labels: rates.recall(LOGITS, labels, positive_class=positive).value)
    close(recall(rates.categorical(labels)), expected)


def test_string_labels_of_many_classes_are_in_sorted_order_or_that_of_their_names():
    names = np.array(["ant", "bee", "cat", "dog"])
    expected = metrics.recall_score(CLASSES, SCORES.argmax(1), average=None)
    close(rates.recall(SCORES, names[CLASSES], positive_class="cat").value, expected[2])
    labels = rates.categorical(names[::-1][CLASSES], names[::-1])
    errors = jax.jit(rates.error_rate)(SCORES, labels, labels)
    close(errors.value, 1 - expected)
    assert errors.names == ("dog", "cat", "bee", "ant")


def test_several_columns_of_groups_give_their_named_intersections():
    frame = pd.DataFrame({"sex": np.where(LABELS, "m", "f"), "age": 20 * GROUPS * LABELS, "hit": LOGITS > 0})
    expected = frame.groupby(["sex", "age"]).hit.mean()  # Only those that occur.
    groups = rates.categorical(frame[["sex", "age"]])
    for measured in (
        rates.positive_rate(LOGITS, frame[["sex", "age"]]),
        rates.positive_rate(LOGITS, (frame.sex, frame.age)),
        jax.jit(lambda groups: rates.positive_rate(LOGITS[::-1], groups[::-1]))(groups),
    ):
        assert measured.names == ("f & 0", "m & 0", "m & 20", "m & 40")
        close(measured.value, expected.to_numpy())


def test_a_rate_takes_memory_in_rows_plus_groups():
    def gradient(logits, groups):
        rate, backward = jax.vjp(lambda x: rates.positive_rate(x, groups, num_groups=100), logits)
        return rate, backward(rate)

    compiled = jax.jit(gradient).lower(np.zeros(100_000), np.zeros(100_000, int)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000 * 100 * 2  # Half of one float array of both sizes.


@pytest.mark.parametrize(
    ("logits", "expected"), [([0.1, 0.9], True), ([-2.0, -0.1], True), ([-1.0, 1.0], False), ([1.0], False)]
)
def test_a_violation_shows_whether_all_predictions_are_one_class(logits, expected):
    rate = rates.positive_rate([*logits, -9.0], mask=[*np.ones_like(logits), 0])
    assert one_class(alx.penalty(alx.between(0, 1), rate)[1]) == expected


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
    assert not after.multiplier[1:].any() and not after.window.updates[1:].any()


def test_precision_is_pooled_over_batches():
    dual = alx.init(0.0, penalty_coefficient=1.0)
    batches = [rates.precision([1.0], [1]), rates.precision(np.ones(9), np.arange(9) == 0)]
    close(feed(dual, [alx.penalty(dual, batch)[1] for batch in batches], update_examples=2).multiplier, 0.2)


@pytest.mark.slow
def test_the_hard_gap_is_held_on_minibatches():
    groups = np.arange(4000) % 2
    score = np.random.default_rng(1).normal(size=4000) + groups

    def gap(shift, rows):
        return rates.demographic_parity(jnp.asarray(score)[rows] - jnp.where(rows % 2, shift, 0), rows % 2)

    def problem(shift, rows):
        return shift**2, gap(shift, rows)

    batches = np.random.default_rng(2).integers(4000, size=(6000, 256))
    path, _ = minimize(problem, 0.0, alx.between(-0.1, 0.1), optax.sgd(0.01), 0, inputs=batches)
    whole = gap(path[3000:].mean(), np.arange(4000))
    assert abs(whole.value - 0.1) < 0.005 < abs(whole.surrogate - 0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rates.error_rate(np.ones((3, 2, 2)), [0, 1, 0]), r"logits.*\(3, 2, 2\)"),
        (lambda: rates.recall(np.ones((2, 3)), [0, 1]), "3 classes.*positive_class="),
        (lambda: rates.recall(np.ones((2, 3)), [0, 1], positive_class=3), "positive_class must be from 0 to 2"),
        (lambda: rates.churn([1.0, 2.0], [0.3, -2.0]), "earlier must be whole"),
        (lambda: rates.positive_rate([1.0, 2.0], weights=[1, -1]), "weights must be finite and at least 0"),
        (lambda: rates.recall([1.0, 2.0], ["no", "yes"]), "positive_class=, which is None"),
        (lambda: rates.recall([1.0, 2.0], ["no", "yes"], positive_class="Yes"), "tells two classes apart"),
        (lambda: rates.recall(np.ones((2, 3)), ["a", "b"], positive_class="a"), "3 classes.*categorical"),
        (lambda: jax.jit(rates.positive_rate)(np.ones(3), np.ones((3, 2))), "traced columns.*categorical"),
        (lambda: rates.positive_rate(special.expit(LOGITS)), "as probabilities do.*before the sigmoid"),
        (lambda: jax.jit(rates.error_rate)(SCORES, CLASSES, CLASSES), "two groups or the 4 classes.*num_groups="),
        (lambda: rates.positive_rate([1.0, 2.0], ["a", "c"], names=["a", "b"]), "among the names.*got c"),
        (lambda: rates.positive_rate([1.0, 2.0], [0, 1], names=["a", "a"]), "a different name"),
        (lambda: rates.positive_rate([1.0, 2.0], [0, 1], names=["a", "b"], num_groups=3), "each of 3 groups"),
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
@pytest.mark.parametrize(
    "bad", [{"logits": [1, np.nan, 1]}, {"labels": [1, -1, 1]}, {"groups": [0, 2, 1]}, {"weights": [1, -1, 1]}]
)
def test_traced_bad_input_makes_the_penalty_nan(rate, bad):
    arguments = {"logits": [1.0, 1.0, 1.0], "labels": [1, 1, 1], "groups": [0, 1, 1], "weights": [1, 1, 1]} | bad
    measured = jax.jit(rate)(**{name: jnp.array(values) for name, values in arguments.items()})
    assert np.isnan(alx.penalty(alx.at_most(1, shape=measured.value.shape), measured)[0])
