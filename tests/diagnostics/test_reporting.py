import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import stats

import alx
from tests.helpers import close, descend, feed, toward


def test_statuses_of_given_values():
    duals = {"a": alx.at_most(1), "b": alx.at_least(1), "c": alx.equal_to(1), "d": alx.between(-1, 1)}
    report = alx.report(duals, {"a": 0.5, "b": 0.9999, "c": 0.9, "d": -1.5})
    assert [v.status for v in report.constraints.values()] == ["slack", "binding", "violated", "violated"]
    close(np.array([v.value for v in report.constraints.values()]), [0.5, 0.9999, 0.9, -1.5])
    assert report.feasible is False
    assert alx.report(duals, {"a": 0, "b": 1, "c": 0.9, "d": 0}, tolerance={"c": 0.2}).feasible is True
    assert alx.report(duals["b"], 0.9999, tolerance=0).feasible is False


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_violated(value):
    assert alx.report(alx.at_most(1), value).feasible is False


def test_nothing_to_judge():
    with jax.debug_nans():
        assert "has never been observed" in str(alx.report(alx.between(0, 1)))
    assert alx.report(alx.at_most(1)).feasible is None
    assert alx.report(alx.at_most(1), alx.Measurement(5.0, weight=0)).feasible is None
    assert alx.report(alx.projected(optax.sgd(0.1), jnp.sum).init(1.0)).feasible is None


@pytest.mark.slow
def test_unmeasured_rows_are_not_feasible():
    dual, one = alx.at_most(1.0, shape=1000), alx.Measurement([0.5], index=[77])
    report = alx.report(dual, one)
    assert report.feasible is None and report.constraints["constraint"].counts == {"slack": 1, "unknown": 999}
    assert "constraint[0]: It has no measurement" in str(report)
    assert not alx.keep_best(alx.init_best(0.0), 0.0, 0.0, dual, one).feasible
    assert alx.report(dual, alx.Measurement(np.zeros(1000), index=np.arange(1000)[::-1])).feasible


def test_a_group_with_no_positives_is_not_feasible():
    logits, labels, groups = np.array([1.0, -1, 1, -1, 1, -1]), np.array([1, 1, 1, 1, 0, 0]), np.repeat([0, 1, 2], 2)
    gaps = alx.rates.equal_opportunity(logits, labels, groups, num_groups=3)
    dual = alx.between(-0.1, 0.1, shape=gaps.value.shape)
    report = alx.report(dual, gaps)
    assert report.feasible is None and "group 2" in report.constraints["constraint"].label
    assert not alx.keep_best(alx.init_best(0.0), 0.0, 0.0, dual, gaps).feasible


@pytest.mark.slow
def test_a_million_rows_take_a_line():
    dual = feed(alx.init(np.zeros(10**6)), [alx.Measurement([-1.0, 2.0], index=[3, 77])] * 5, force=True)
    lines = str(alx.report(dual)).splitlines()
    assert len(lines) == 3 and "1 violated, 999,998 unknown, 1 slack; worst is [77]" in lines[1]


def test_the_worst_element_is_named():
    dual = alx.at_most(1.0, names=[["a", "b"], ["c", "d"]])
    assert "worst is [c]" in str(alx.report(dual, [[0, 2], [3, 0]]))
    assert "worst is [1, 0]" in str(alx.report(alx.at_most(1.0, shape=(2, 2)), [[0, 2], [3, 0]]))


def events(count, rows):
    return alx.rates.positive_rate(np.where(np.arange(rows) < count, 1.0, -1.0))


def test_a_held_out_sample_is_judged_by_its_interval():
    # With no event in n rows, Clopper and Pearson's upper end is 1 − α^(1/n): under 1% from n = 299, at α = 0.05.
    dual = alx.at_most(0.01)
    assert alx.report(dual, events(0, 298)).feasible is True
    unsure = alx.report(dual, events(0, 298), confidence=0.95, tolerance=0)
    assert unsure.feasible is None and "more held-out data" in str(unsure)
    close(np.array(unsure.constraints["constraint"].interval), [0, 1 - 0.05 ** (1 / 298)])
    assert alx.report(dual, events(0, 299), confidence=0.95, tolerance=0).feasible is True
    assert alx.report(dual, events(4, 298), confidence=0.95).feasible is None
    assert alx.report(dual, events(12, 298), confidence=0.95).feasible is False


def parity(hits, rows):
    logits = np.concatenate([np.where(np.arange(n) < k, 1.0, -1.0) for k, n in zip(hits, rows, strict=True)])
    return alx.rates.positive_rate(logits, np.repeat(["north", "south", "islands"], rows), names=REGIONS)


REGIONS = ["north", "south", "islands"]


def test_the_audit_has_a_row_for_each_element():
    hits, rows = [100, 900, 2], [1000, 1000, 20]
    duals = {"flagged": alx.at_most(0.2, shape=3, multiplier_init=[1.0, 2.0, 3.0]), "size": alx.at_most(1.0)}
    values = {"flagged": parity(hits, rows), "size": alx.Measurement(0.5, standard_error=0)}
    audit = alx.report(duals, values, confidence=0.96).audit()
    frame = pd.DataFrame(audit)
    assert list(frame.constraint + frame.element) == ["flaggednorth", "flaggedsouth", "flaggedislands", "size"]
    assert list(frame.status) == ["slack", "violated", "unknown", "slack"]
    ends = [stats.binomtest(k, n).proportion_ci(0.98) for k, n in zip(hits, rows, strict=True)]
    expected = np.c_[[0.1, 0.9, 0.1], rows, ends, [1, 2, 3]]
    close(frame[["value", "count", "low", "high", "multiplier"]].to_numpy()[:3], expected, 1e-5)
    assert str(audit).splitlines()[4].split() == ["size", "0.5", "-", "0.5", "0.5", "0", "slack"]


def test_the_audit_of_a_run_counts_observations_and_includes_projections():
    states = feed(alx.init(np.zeros(300)), [np.ones(300)] * 2), alx.projected(optax.sgd(0.1), jnp.sum).init(1.0)
    audit = alx.report(states).audit()
    assert audit["count"][0] == 2 and audit["element"][299] == "299" and audit["constraint"][300] == "projection"
    assert str(audit).endswith("and 101 more rows")


@pytest.mark.slow
def test_a_claim_that_cannot_be_made_gives_the_tightest_bound_and_the_rows_that_it_lacks():
    def judged(bound, islands=50):
        gaps = alx.rates.gaps(parity([1000, 1000, islands // 5], [5000, 5000, islands]))
        return alx.report(alx.between(-bound, bound, shape=3), gaps, confidence=0.95, tolerance=0)

    verdict = judged(0.05).constraints["constraint"]
    tightest = np.max(np.abs(verdict.certified))
    assert judged(1.001 * tightest) and not judged(0.999 * tightest)
    ((group, more),) = verdict.rows_needed.items()
    assert group == "islands" and judged(0.05, 50 + 5 * (more // 5 + 1)) and not judged(0.05, 50 + 5 * (more // 5 - 2))
    assert f"{more} in islands" in verdict.reason and "can certify is [-0." in verdict.reason
    assert "finish" not in verdict.reason


def test_a_rate_with_no_events_needs_the_rows_that_clopper_and_pearson_ask():
    unseen = alx.report(alx.at_most(0.01), events(0, 100), confidence=0.95, tolerance=0).constraints["constraint"]
    assert abs(unseen.rows_needed["the sample"] - 199) <= 2 and "<= 0.0296" in unseen.reason  # 1 − 0.05^(1/100).


def test_a_skewed_sample_is_told_to_give_its_range():
    assert "within=" in str(alx.report(alx.at_most(9.0), alx.mean(np.r_[np.zeros(99), 5.0]), confidence=0.95))


def test_probabilities_that_jit_let_through_are_never_feasible():
    dual, probabilities = alx.between(-0.1, 0.1), np.linspace(0, 1, 2000)
    gap = jax.jit(alx.rates.demographic_parity)(probabilities, probabilities > 0.5)
    for report in (alx.report(dual, gap), alx.report(dual, alx.pool([gap, gap]), confidence=0.95)):
        assert report.feasible is None and "before the sigmoid" in str(report)
    assert not alx.keep_best(alx.init_best(0.0), 0.0, 0.0, dual, gap).feasible


def test_the_multiplier_of_a_surrogate_is_not_printed_as_a_price():
    printed = str(alx.report(alx.at_most(0.01, multiplier_init=3.0), events(1, 100)))
    assert "price" not in printed and "mean multiplier" in printed


def test_confidence_allows_for_every_side_of_every_constraint():
    duals = {"a": alx.at_most(2.0), "b": alx.between(-9, 9, shape=2)}
    values = {"a": alx.Measurement(0.0, standard_error=1), "b": alx.Measurement([0, 0], standard_error=0)}
    assert alx.report(duals["a"], values["a"], confidence=0.95).feasible is True
    report = alx.report(duals, values, confidence=0.95)
    assert report.feasible is None
    close(report.constraints["a"].interval[1], 2.326348)  # The normal quantile at 0.05 / 5.


def test_a_held_out_sample_may_be_indexed():
    rows = alx.Measurement([0.5, 9.0, 0.0], weight=[1, 0, 1], index=[2, -1, 0], standard_error=[1.0, 1.0, 0.1])
    verdict = alx.report(alx.at_most(1.0, shape=3), rows, confidence=0.9).constraints["constraint"]
    assert verdict.counts == {"slack": 1, "unknown": 2}


@pytest.mark.slow
def test_optimizer_states_are_searched():
    inner = alx.projected(optax.sgd(0.1), lambda x: x[0])
    tx = optax.apply_if_finite(alx.constrained(inner, lambda x: {"cap": x[1]}, {"cap": alx.at_most(1.0)}), 3)
    _, state = descend(tx, toward([2.0, 2.0]), [0.0, 0.0], 1000)
    report = alx.report(state)
    assert {name: v.status for name, v in report.constraints.items()} == {"cap": "binding", "projection": "binding"}
    assert alx.report(state, {"cap": 2.0}).feasible is False
    metrics = jax.jit(alx.metrics)(state)
    close(np.array([metrics[key] for key in ("cap/value", "cap/price", "projection/residual")]), [1, 1, 0], 1e-3)


def test_refusals():
    with pytest.raises(ValueError, match="holds no state of alx"):
        alx.report(optax.adam(0.1).init(1.0))
    with pytest.raises(TypeError, match="use alx.metrics"):
        jax.jit(alx.report)(alx.at_most(1))
    with pytest.raises(ValueError, match=r"tolerance names \['b'\]"):
        alx.report({"a": alx.at_most(1)}, tolerance={"b": 1})
    with pytest.raises(ValueError, match=r"values\[a\] does not say how uncertain it is.*alx.mean"):
        alx.report({"a": alx.at_most(1)}, {"a": 0.5}, confidence=0.95)
    with pytest.raises(ValueError, match="needs values"):
        alx.report(alx.at_most(1), confidence=0.95)
    with pytest.raises(ValueError, match="such as 0.95"):
        alx.report(alx.at_most(1), events(0, 9), confidence=95)


@pytest.mark.parametrize(
    "state",
    [lambda: alx.at_most(1.0), lambda: alx.projected(optax.sgd(0.1), jnp.sum).init(jnp.ones(2))],
    ids=["multiplier", "projection"],
)
def test_a_stack_of_states_is_refused_with_the_remedy(state):
    with pytest.raises(ValueError, match=r"stack of states.*leaf\[0\]"):
        alx.report(jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), state()))


def test_an_equality_on_a_sample_is_told_to_give_a_tolerance():
    sample = alx.mean(np.linspace(0, 2, 1000))
    assert "tolerance=" in str(alx.report(alx.equal_to(1.0), sample, confidence=0.95))
    assert alx.report(alx.equal_to(1.0), sample, confidence=0.95, tolerance=0.1).feasible


def test_a_loss_beside_the_value_is_named():
    with pytest.raises(ValueError, match=r"\(loss, value\)"):
        alx.report(alx.at_most(1.0), (3.0, 3.0))


@pytest.mark.parametrize("pick", [lambda x: x[0], lambda x: 2 * x[1], lambda x: x[1:]])
def test_probabilities_are_still_known_after_elements_are_picked(pick):
    probabilities = np.linspace(0, 1, 400)
    rate = jax.tree.map(pick, jax.jit(alx.rates.positive_rate)(probabilities, np.arange(400) % 2))
    assert alx.report(alx.between(-2, 2, shape=rate.value.shape), rate).feasible is None


@pytest.mark.parametrize("function", [alx.report, alx.penalty])
def test_the_same_names_in_another_order_are_refused(function):
    logits, groups = [-1.0, -1.0, 2.0, 2.0], ["a", "a", "b", "b"]
    dual = alx.at_most([0.1, 1.0], names=["b", "a"])
    with pytest.raises(ValueError, match="has the order.*Use the same names="):
        function(dual, alx.rates.positive_rate(logits, groups))
    assert alx.report(dual, alx.rates.positive_rate(logits, groups, names=["b", "a"])).feasible is False


def test_a_repeated_row_is_judged_by_all_its_entries_with_confidence():
    values = np.array([[5.0] * 3, [0.0] * 3, [0.0] * 3, [9.0] * 3])
    measured = alx.Measurement(values, index=[0, 0, 1, 1], weight=[1, 1, 1, 0], standard_error=0.1)
    report = alx.report(alx.at_most(1.0, shape=(2, 3)), measured, confidence=0.95)
    assert report.feasible is False
    close(report.audit()["high"], np.repeat([2.5, 0], 3) + 0.1 * stats.norm.isf(0.05 / 6))
