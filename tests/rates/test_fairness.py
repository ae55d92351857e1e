import itertools

import jax
import numpy as np
import pytest
from fairlearn import metrics, reductions

import alx
from alx import rates
from tests.helpers import MODES, close, mesh, on_replicas

random = np.random.default_rng(0)
LOGITS, LABELS, GROUPS = random.normal(size=200), random.integers(2, size=200), random.integers(3, size=200)
WEIGHTS, PREDICTED = random.exponential(size=200), (LOGITS > 0).astype(int)
NAMES = ["a", "b", "c"]


def test_weighted_gaps_match_fairlearn():
    def gaps(metric):
        by_group = metrics.MetricFrame(
            metrics=metric,
            y_true=LABELS,
            y_pred=PREDICTED,
            sensitive_features=GROUPS,
            sample_params={"sample_weight": WEIGHTS},
        ).by_group
        return [b - a for a, b in itertools.combinations(by_group, 2)]

    options = {"names": NAMES, "weights": WEIGHTS}
    close(rates.demographic_parity(LOGITS, GROUPS, **options).value, gaps(metrics.selection_rate))
    close(rates.equal_opportunity(LOGITS, LABELS, GROUPS, **options).value, gaps(metrics.true_positive_rate))
    odds = rates.equalized_odds(LOGITS, LABELS, GROUPS, **options)
    close(odds.value, [gaps(metrics.true_positive_rate), gaps(metrics.false_positive_rate)])
    assert odds.names[1] == ("false positives: b - a", "false positives: c - a", "false positives: c - b")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # fairlearn's use of pandas.
def test_gaps_to_the_overall_rate_are_fairlearns_moments():
    def moments(moment):
        moment.load_data(LOGITS[:, None], LABELS, sensitive_features=GROUPS)
        return moment.gamma(lambda _: PREDICTED)

    parity = rates.demographic_parity(LOGITS, GROUPS, names=NAMES, overall=True)
    close(parity.value, moments(reductions.DemographicParity())["+"])
    errors = rates.gaps(rates.error_rate(LOGITS, LABELS, GROUPS, names=NAMES), ratio=0.8, overall=True)
    expected = moments(reductions.ErrorRateParity(ratio_bound=0.8))
    close(errors.value, [*expected["-"], *expected["+"]])
    assert errors.names[::3] == ("0.8 * overall - a", "0.8 * a - overall")


def test_the_ratio_gaps_cross_zero_at_fairlearns_ratio():
    ratio = metrics.demographic_parity_ratio(LABELS, PREDICTED, sensitive_features=GROUPS)
    gap = rates.demographic_parity(LOGITS, GROUPS, names=NAMES, ratio=ratio)
    close(gap.value.max(), 0)
    by_name = {name: PREDICTED[i == GROUPS].mean() for i, name in enumerate(NAMES)}
    close(gap.value, [ratio * by_name[name.split()[2]] - by_name[name.split()[4]] for name in gap.names])
    assert len(set(gap.names)) == 6


def test_the_names_of_a_gap_make_its_state():
    odds = rates.equalized_odds(LOGITS, LABELS, GROUPS, names=NAMES)
    assert alx.between(-0.1, 0.1, names=odds.names).shape == (2, 3)
    assert alx.between(-0.1, 0.1, names=rates.demographic_parity(LOGITS, LABELS).names).shape == ()


def pooled(measure, mode="vmap"):
    """What `penalty` makes of the worked example: all positive on one replica, and all negative on the other."""

    def violation(dual, batch):
        return alx.penalty(dual, measure(*batch), axis_name="batch")[1]

    batch = np.repeat([1.0, -1.0], 4), np.array([0, 0, 0, 1, 0, 1, 1, 1])
    return on_replicas(mode, violation, alx.at_most(0.0), batch, devices=2)


def test_the_axis_is_named_once():
    violation = pooled(rates.demographic_parity)
    close((violation.value, violation.predicted), (-0.5, np.array([4, 4])))


def test_a_changed_gap_is_right_or_refused():
    def doubled(gap):
        return gap.replace(value=2 * gap.value)

    def mapped(function):
        return pooled(lambda *batch: jax.tree.map(function, rates.demographic_parity(*batch))).value

    close(mapped(lambda x: 2 * x), -1)
    assert np.isnan(mapped(lambda x: x + 1))
    close(pooled(lambda *batch: doubled(rates.demographic_parity(*batch, axis_name="batch"))).value, -1)
    with pytest.raises(ValueError, match="changed before it was pooled.*axis_name to the rate"):
        pooled(lambda *batch: doubled(rates.demographic_parity(*batch)))
    close(alx.penalty(alx.at_most(0.0), doubled(rates.demographic_parity([1.0, -1.0], [0, 1])))[1].value, -2)


def test_elements_picked_by_tree_map_still_pool():
    def second(logits, groups):
        return jax.tree.map(lambda x: x[1], rates.equalized_odds(logits, 0 * groups, groups))

    close(pooled(second).value, -0.5)


@pytest.mark.slow
def test_a_gap_cannot_be_pooled_by_observe_alone():
    def step(logits):
        dual = alx.at_most(0.0)
        return alx.observe(dual, alx.penalty(dual, rates.demographic_parity(logits, [0, 1]))[1], axis_name="batch")

    with pytest.raises(ValueError, match="axis_name to penalty"):
        jax.vmap(step, axis_name="batch")(np.ones((2, 2)))


def every_kind(scale, batch, **options):
    logits, labels, groups, weights = scale * batch[0], *batch[1:]
    options |= {"names": NAMES, "weights": weights}
    return [
        rates.equalized_odds(logits, labels, groups, **options),
        rates.gaps(rates.precision(logits, labels, groups, **options), ratio=0.8, overall=True),
        rates.churn(logits[:, None] ** np.arange(3.0, dtype=np.float32)[None], groups, groups, **options),
        rates.gaps(alx.mean(logits**2, groups, **options)),
    ]


BY_GROUP = tuple(array[np.argsort(GROUPS)] for array in (LOGITS, LABELS, GROUPS, WEIGHTS))  # Most shards lack one.


@pytest.mark.parametrize("mode", MODES[1:3])
@pytest.mark.slow
def test_values_and_gradients_pool_exactly_over_replicas(mode):
    def measure(scale, batch, axis_name="batch"):
        def term(scale):
            values = every_kind(scale, batch)
            duals = [alx.at_most(-1, shape=v.value.shape, multiplier_init=1, method=alx.methods.phr()) for v in values]
            term, violations = alx.penalty(duals, values, axis_name=axis_name)
            return term, [(v.value, v.weight) for v in violations]

        gradient, measured = jax.grad(term, has_aux=True)(scale)
        return jax.lax.pmean(gradient, axis_name) if axis_name else gradient, measured

    close(on_replicas(mode, measure, 1.0, BY_GROUP), jax.jit(measure, static_argnums=2)(1.0, BY_GROUP, None), 1e-5)


@pytest.mark.slow
def test_a_rate_given_the_axis_is_that_of_the_whole_batch():
    shards = on_replicas("shard_map", lambda *args: every_kind(*args, axis_name="batch"), 1.0, BY_GROUP)
    for got, expected in zip(shards, jax.jit(every_kind)(1.0, BY_GROUP), strict=True):
        close((got.value, got.surrogate, got.weight), (expected.value, expected.surrogate, expected.weight), 1e-5)
        close(alx.interval(got, 0.05), alx.interval(expected, 0.05), 1e-5)


def test_rates_share_one_collective():
    def term(batch):
        values = every_kind(1.0, batch)[:2]
        return alx.penalty([alx.at_most(0, shape=v.value.shape) for v in values], values, axis_name="batch")[0]

    sharded = jax.jit(jax.shard_map(term, mesh=mesh(), in_specs=jax.P("batch"), out_specs=jax.P()))
    assert sharded.lower(BY_GROUP).compile().as_text().count(" all-reduce(") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rates.demographic_parity(LOGITS, LABELS, ratio=1.25), "ratio must be at most 1"),
        (lambda: rates.gaps(np.ones(3)), "what a rate or alx.mean returned"),
        (lambda: rates.gaps(rates.demographic_parity(LOGITS, GROUPS, names=NAMES)), "gaps already"),
    ],
)
def test_gaps_refuse_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
