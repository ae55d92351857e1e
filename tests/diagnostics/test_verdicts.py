import numpy as np
import pytest
from scipy import signal

import alx
from benchmarks import verdicts
from tests.diagnostics.runs import noise, seen, verdict
from tests.helpers import close


def answers(runs, bound, **options):
    return [alx.report(seen(values, bound, **options)).feasible for values in runs]


@pytest.mark.parametrize(("mean", "status"), [(0.5, "slack"), (1.0, "unknown"), (1.5, "violated")])
def test_noise_is_allowed_for_and_is_no_excuse(mean, status):
    judged = verdict(seen(mean + noise(2000)))
    assert judged.status == status and judged.interval[0] < mean < judged.interval[1]
    assert 0.035 < judged.uncertainty < 0.12  # The mean of the last 720 readings has a standard error of 0.037.


def test_an_open_verdict_says_what_would_settle_it():
    report = alx.report({"gap": seen(1 + noise(500))})
    assert report.feasible is None and not report and not report.findings
    assert "- gap: It is within noise of its bound: from 0." in str(report) and "report(duals, values)" in str(report)


def test_skewed_readings_over_the_bound_are_never_feasible():
    assert True not in answers(np.random.default_rng(0).exponential(1.5, (40, 100)), 1.0)


def test_heavy_tails_are_allowed_for():
    readings = np.exp(2.5 * noise(200, 100) - 2.5**2 / 2)  # Their mean is 1, and their median 0.04.
    assert answers(readings, 0.9).count(True) <= 10


@pytest.mark.parametrize(("steps", "runs"), [(3000, 20), (150, 100)])
def test_rare_events_over_the_bound_are_not_feasible(steps, runs):
    rates = np.random.default_rng(0).binomial(32, 0.002, (runs, steps)) / 32
    assert answers(rates, 0.001).count(True) <= 0.05 * runs


def slow_noise(correlation, runs, steps):
    return signal.lfilter([1], [1, -correlation], noise(runs, steps + 500))[:, 500:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "runs",
    [slow_noise(0.9, 300, 100), slow_noise(0.99, 60, 1000), noise(200, 8) ** 2 - 1, noise(200, 5) ** 2 - 1],
    ids=["slow", "slower", "eight skewed readings", "five"],
)
def test_a_mean_on_the_bound_is_seldom_given_either_verdict(runs):
    given = answers(1 + runs, 1.0)
    assert max(given.count(True), given.count(False)) <= 0.05 * len(runs)


def test_noise_that_happens_to_cancel_is_still_noise():
    close(verdict(seen([0, 2] * 500)).uncertainty, 1 / np.sqrt(360), 1e-3)


def test_a_group_counts_by_its_weight():
    assert verdict(seen([0.0, 2.0] * 500, 1.5, weight=[1, 9] * 500)).status == "violated"  # The pooled mean is 1.8.


def test_exact_values_that_take_turns_outside_are_not_feasible():
    gaps = 0.03 + 0.03 * np.eye(45)[np.arange(900) % 45]
    dual = seen(gaps, 0.05)
    assert alx.report(dual).feasible is None and "on a typical step some element is outside" in str(alx.report(dual))
    assert alx.report(dual.replace(bound=0.07)).feasible
    assert alx.report(seen(gaps, 0.07).replace(bound=0.05)).feasible is None


def test_fresh_points_of_which_some_are_outside_are_not_feasible():
    assert alx.report(seen(0.5 + noise(2000, 45))).feasible is None  # 31% are outside.
    far_inside = -3 + noise(2000, 45)
    far_inside[-1, 0] = 1.1
    assert alx.report(seen(far_inside)).feasible


def test_parity_over_ten_groups_is_not_feasible_within_the_noise_of_the_small_ones():
    random, (first, second) = np.random.default_rng(0), np.triu_indices(10, 1)
    rates, sizes = np.array([0.15] * 8 + [0.12, 0.19]), np.array([150, 70, 12, 12, 5, 3, 2, 1, 1, 1])
    batches = random.binomial(sizes, rates, (10, 1000, 10)) / sizes  # The true gap is 0.07.
    assert True not in answers(batches[..., first] - batches[..., second], (-0.05, 0.05), make=alx.between)


def test_one_of_many_noisy_elements_is_not_violated_by_chance():
    events = np.random.default_rng(0).random((20, 300, 45)) < 0.2
    assert answers(events, 0.2).count(False) <= 1
    assert answers(1 + slow_noise(0.9, 20 * 45, 100).reshape(20, 45, 100).swapaxes(1, 2), 1.0).count(False) <= 1


def test_many_exact_elements_are_feasible_as_soon_as_each_is():
    assert alx.report(seen(1 + 30 * 0.9 ** np.arange(300)[:, None] + 1.2e-5 * noise(300, 45)))


@pytest.mark.parametrize(("before", "after"), [(1000, 200), (300, 60), (100, 50)])
def test_a_jump_is_violated_with_its_value(before, after):
    judged = [verdict(seen(np.repeat([4, 8], [before, after]) + e, 4.0)) for e in noise(10, before + after)]
    values = [one.value for one in judged if one.status == "violated"]
    assert len(values) >= 9 and abs(np.mean(values) - 8) < 0.8


@pytest.mark.parametrize(("before", "after"), [(1000, 5), (300, 20)])
def test_a_recent_jump_is_not_feasible(before, after):
    assert True not in answers(np.repeat([4, 8], [before, after]) + noise(10, before + after), 7.0)


def test_a_level_that_leaves_the_bound_late_is_never_feasible():
    duals = verdicts.after(0.5 + 0.3 * noise(10, 100_000))
    assert verdicts.shares(duals, 0.8)[0] == 1
    for late in range(4):
        duals = verdicts.after(0.9 + 0.3 * noise(10, 500, seed=late), duals)
        assert verdicts.shares(duals, 0.8)[0] == 0


def test_a_bound_that_is_tightened_late_and_then_met_is_not_violated():
    for new_level in (0.5, 0.45):
        duals = verdicts.after(np.repeat([1.0, new_level], [20_000, 1500]) + 0.3 * noise(10, 21_500))
        assert verdicts.shares(duals, 0.5)[1] == 0


@pytest.mark.parametrize(("end", "feasible"), [(1.0, True), (0.997, True), (1.003, False)])
def test_an_exact_run_whose_last_values_agree_gets_an_answer(end, feasible):
    rough_start = noise(300)
    assert alx.report(seen(end + np.append(rough_start, 3e-6 * noise(5)))).feasible is feasible


def test_tiny_values_between_rare_events_are_not_taken_as_exact():
    events = np.random.default_rng(0).random((10, 1000)) < 0.03
    assert True not in answers(events + 1e-8 * abs(noise(10, 1000)), 0.02)


def test_an_exact_value_that_has_just_left_is_not_feasible():
    assert alx.report(seen([0.5] * 5000 + [1.5])).feasible is None


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_exact_runs_get_definite_answers_in_any_units(scale):
    decay = np.exp(-np.arange(150) / 12)
    paths = {"binding": 1 + 30 * decay * np.cos(np.arange(150) / 5), "slack": 0.99 + 9 * decay}
    for status, path in (paths | {"violated": np.linspace(3, 1.01, 150)}).items():
        judged = verdict(seen(scale * path, scale))
        assert judged.status == status
        close(judged.value / scale, path[-1], 1e-3)


def test_every_kind_is_judged():
    readings = np.append(0.1 * noise(499), 0.1)
    assert verdict(seen(readings, -0.1, make=alx.at_least)).status == "slack"
    assert verdict(seen(readings, 0.1, make=alx.at_least)).status == "violated"
    assert verdict(seen(readings, (-0.05, 0.05), make=alx.between)).status == "slack"
    assert verdict(seen(readings, (0.05, 0.5), make=alx.between)).status == "violated"
    equality = seen(readings, 0.0, make=alx.equal_to)
    assert verdict(equality).status == "unknown" and verdict(equality, tolerance=0.05).status == "binding"


@pytest.mark.parametrize(("ratio", "steps"), [(-1.2, 100), (-1.05, 600), (1.5, 20)])
def test_divergence_is_not_excused_as_noise(ratio, steps):
    assert alx.report(seen(ratio ** np.arange(steps) - 2, make=alx.equal_to)).feasible is False


def test_a_few_readings_can_only_show_a_violation():
    assert answers([[1.5], [10, 5, 2.5], [0.5], [3, -2], [0.5] * 5], 1.0) == [False, False, None, None, True]
    assert answers([16 + noise(8), [0.5, 0.6, 0.4, 0.5, 0.8, 0.7]], 1.0) == [False, None]


def test_readings_that_are_not_finite_make_the_past_stale():
    assert answers([[0.5] * 9 + [np.nan] * 4, [0.5] * 9 + [np.nan] * 5], 1.0) == [True, None]


def test_a_moved_bound_judges_the_same_values():
    dual = seen([1.5], 2.0).replace(bound=1.0)
    assert (verdict(dual).status, verdict(dual).value) == ("violated", 1.5)
    close([alx.metrics(dual)[f"constraint/{key}"] for key in ("value", "violation")], [1.5, 0.5])
    assert not alx.keep_best(alx.init_best(0.0), 0.0, 0.0, dual, 1.5).feasible


def test_exact_values_are_slack_whatever_the_training_noise():
    assert verdict(seen(0.02 + 0.05 * noise(500), 0.02, multiplier=1), values=0.0168).status == "slack"


@pytest.mark.parametrize(("value", "holds"), [(1.0005, True), (1.002, False)])
def test_report_and_keep_best_give_one_answer(value, holds):
    dual = alx.at_most(1.0)
    assert alx.report(dual, value).feasible is holds
    assert alx.keep_best(alx.init_best(0.0), 0.0, 0.0, dual, value).feasible == holds


def test_the_tolerance_of_a_bound_of_0_follows_the_values_seen():
    small, wild = seen([1e-10], 0.0), seen([1e6], 0.0)
    assert alx.report(small, 1e-14) and not alx.report(small, 1e-12) and not alx.report(wild, 0.002)
    assert not alx.report(alx.at_most(0.0), 1e-12) and alx.report(alx.equal_to(0.0), 1e-12)
    assert not alx.report(alx.between(100, 101), 101.01)  # A thousandth of the width, which is the lesser.


def test_price_peak_and_cumulative_violation():
    dual = seen([0.0, 4.0, 2.0] + [1.0] * 997, multiplier=[2.0] * 999 + [0.0])
    metrics, judged = alx.metrics(dual), verdict(dual)
    close(
        [metrics[f"constraint/{key}"] for key in ("price", "peak_violation", "cumulative_violation")], [2, 3, 4], 0.01
    )
    close([judged.multiplier, judged.price, judged.peak, judged.cumulative], [0, 2, 3, 4], 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Gaussian", "exponential", "lognormal, σ = 2", "events on 10% of steps"])
def test_error_rates(name):
    feasible, violated, right = np.transpose(list(verdicts.error_rates(verdicts.NOISES[name], [100, 3000], 200)))
    assert feasible.max() <= 0.05 and violated.max() <= 0.05
    if name.startswith("lognormal") and 0.88 <= right.min() < 0.9:
        pytest.xfail("A known miss: at 3,000 steps it is right in 89.5% of clear cases, as docs/benchmarks.md says.")
    assert right.min() >= 0.9
