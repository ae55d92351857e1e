import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests.diagnostics.runs import noise, seen
from tests.helpers import feed, feed_many, minimize, p1

T = np.arange(150)
RISING = np.geomspace(1e-3, 100, 150)


def only_finding(dual, *values):
    (finding,) = alx.report(dual, *values).findings
    return finding


# What was seen in 150 updates or so, and the words of the one finding that it earns.
TROUBLE = {
    "too weak": (
        partial(seen, 16 - 16 * 0.9**T + noise(150), bound=4, multiplier=RISING / 1e4, loss=-20),
        "still too small.*multiplier_init",
    ),
    "capped": (partial(seen, 2 + 0 * T, multiplier=0.5, loss=9, max_multiplier=0.5), "at its cap"),
    "slow": (partial(seen, 6 - T / 150, multiplier=RISING, loss=9), "on its way.*needs 6[0-9][0-9] more steps"),
    "no gradient": (partial(seen, 2 + 0.1 * noise(150), multiplier=1e5 * RISING, loss=1), "not responded.*surrogate"),
    "infeasible": (
        partial(seen, 1.5 + 3 * 0.9**T + 0.3 * (T > 100), multiplier=RISING, loss=1),
        r"at 1\.8\. .*may be infeasible: loosen it to what was reached.$",
    ),
    "barely infeasible": (partial(seen, 1.01 + 0.9**T, multiplier=RISING, loss=9), "may be infeasible"),
    "a drift that may be noise": (
        partial(seen, 1.5 + 3 * 0.8**T - T / 1200 + 0.01 * (-1) ** T, multiplier=RISING, loss=1),
        "levelled off",
    ),
    "no loss to go by": (
        partial(seen, 1.5 + 3 * 0.9**T, multiplier=RISING),
        "may be infeasible.*Give observe the loss",
    ),
    "met before": (partial(seen, [0.5] * 50 + [9] * 50 + [3] * 500, multiplier=5, loss=1), "at 3. It has levelled off"),
    "diverging": (partial(seen, 1.5 ** T[:30]), "growing fast"),
    "skipped": (partial(seen, [0, np.nan, 0]), "^constraint: skipped 1 observations"),
}
HEALTHY = {
    "just begun": partial(seen, 2 + 0 * T[:90], multiplier=1e-3, loss=1),
    "nearly there": partial(seen, 6 - T / 40, multiplier=1e-3, loss=1),
    "nearly there, under noise": partial(seen, 6 - T / 40 - 0.1 * (-1) ** T, multiplier=1e-3, loss=1),
    "a late excursion": partial(seen, [0.5] * 690 + [1.5] * 10, multiplier=1e-3, loss=1),
    "a steady climb": partial(seen, 1 + T[:90] / 10),
    "a first few steps": partial(seen, 1.9 ** T[:15]),
    "a climb that is short of the start": partial(seen, [99.0] + [1.0] * 140 + list(1 + 1.5 ** T[:9])),
    "ringing down slowly": partial(seen, 1 + 0.98**T * np.sin(T / 6), multiplier=1),
    "a ripple": partial(seen, 1 + 0.003 * np.sin(T / 6), multiplier=1),
    "overshooting": partial(seen, np.minimum(T / 50, 1.5), multiplier=1e-3, loss=1),
    "only just outside": partial(seen, [0.5] * 145 + [3] * 5, multiplier=1e-3, loss=1),
    "ringing down": partial(seen, 1 + 0.96**T * np.sin(T / 6), multiplier=1),
    "one slow swing": partial(seen, 1 + np.sin(T / 15), multiplier=1),
    "swinging far inside": partial(seen, -2 + np.sin(T / 6)),
    "noisy": partial(seen, 1 + noise(150), multiplier=abs(noise(150)), loss=1),
    "one outlier": partial(seen, [*(0.1 * noise(149)), 50]),
    "slack after a start outside": partial(seen, 0.5 + 0 * T, multiplier=np.repeat([0.01, 1.0, 0.0], [30, 70, 50])),
}


@pytest.mark.parametrize("name", TROUBLE)
def test_trouble_gets_one_finding_that_names_its_cause(name):
    run, words = TROUBLE[name]
    assert re.search(words, only_finding(run()))


@pytest.mark.parametrize("name", HEALTHY)
def test_what_looks_like_trouble_and_is_not_gets_none(name):
    assert not alx.report(HEALTHY[name]()).findings


def test_values_that_hold_outrank_a_history_that_did_not():
    dual = TROUBLE["infeasible"][0]()
    assert alx.report(dual, 1.5).findings and not alx.report(dual, 0.9).findings


def test_a_state_that_is_never_updated():
    assert "observed 150 times but never updated" in only_finding(feed_many(alx.init(1.0), jnp.ones(150))[0])


@pytest.mark.parametrize("wrong", [jax.nn.sigmoid, jax.nn.log_sigmoid, jnp.ones_like])
def test_predictions_of_one_class(wrong):
    groups, dual = np.arange(32) % 2, alx.between(-0.02, 0.02)
    sound, constant = (jax.jit(alx.rates.demographic_parity)(f(noise(32)), groups) for f in (jnp.asarray, wrong))
    assert constant.value == 0 and "every prediction is one class" in only_finding(dual, constant)
    violations = [alx.penalty(dual, gap)[1] for gap in (constant, sound, constant)]
    assert "one class" in only_finding(feed(dual, violations[:1]))
    assert not alx.report(feed(dual, violations), sound).findings
    assert "one class" in only_finding(feed(dual, violations + violations[:1] * 30))
    assert alx.report(feed(dual, violations[:1] * 30)).feasible is None


def test_only_the_bounds_that_conflict_are_named():
    moving = 1.5 + 0.9**T
    duals = {
        "stuck": seen(np.stack([moving, 0.5 + 0 * T, moving], 1), multiplier=5, loss=1),
        "held at a rising cost": seen(1 + 0 * T, multiplier=T, loss=1),
        "held": seen(1 + 0 * T, multiplier=5, loss=1),
        "cut off": seen(2 + 0 * T, multiplier=T, loss=1),
        "capped": seen(moving, multiplier=5, loss=1, max_multiplier=5),
    }
    conflict, *others = alx.report(duals).findings
    assert conflict.startswith("held at a rising cost and stuck[0] and stuck[2] conflict")
    assert [finding.split(":")[0] for finding in others] == ["capped", "cut off"]


@pytest.mark.parametrize(
    "method",
    [alx.methods.auto(), *(pytest.param(m(), marks=pytest.mark.slow) for m in (alx.methods.phr, alx.methods.pid))],
)
def test_a_conflict_in_training_is_not_blamed_on_a_missing_gradient(method):
    def terms(w, _):
        values = {"left": (w[0] + 1) ** 2 + 0.25, "right": (w[0] - 1) ** 2 + 0.25, "other": w[1], "wide": w[0]}
        return (w[0] - 0.1) ** 2 + (w[1] - 2) ** 2, values

    bounds = {"left": 0.8, "right": 0.8, "other": 1.0, "wide": 5.0}
    duals = {name: alx.at_most(bound, method=method) for name, bound in bounds.items()}
    report = alx.report(minimize(terms, [0.05, 0.0], duals, optax.adam(0.01), 2000, path="gradients")[1])
    assert report.feasible is False and report.findings[0].startswith("left and right conflict")
    assert not re.search("gradient|best value|other:|wide:", str(report.findings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "dual", "steps", "words"),
    [
        (lambda x, e: (p1(x, e)[0], jax.lax.stop_gradient(x)), alx.at_most(1.0), 2000, "no gradient"),
        (p1, alx.at_most(1.0, method=alx.methods.pid(max_multiplier=0.5)), 2000, "at its cap"),
        (p1, alx.at_most(-1.0, method=alx.methods.lagrangian(optax.sgd(1e-5))), 150, "still too small"),
        (
            lambda x, e: (p1(x, e)[0], (x + 1) ** 2 + 1),
            alx.at_most(0.5, method=alx.methods.phr()),
            2000,
            r"at 1(\.0\d*)?\. .*infeasible",
        ),
    ],
)
def test_trouble_in_real_runs(problem, dual, steps, words):
    assert re.search(
        words, str(alx.report(minimize(problem, 0.0, dual, optax.sgd(0.01), steps, force=True)[1]).findings)
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", [alx.methods.auto(), alx.methods.phr()], ids=["auto", "phr"])
def test_healthy_runs_are_silent_and_exact_ones_end_feasible(method):
    @jax.jit
    @jax.vmap
    def train(duals, inputs):
        def problem(x, e):
            return 0.5 * (x - e[0]) ** 2, x + e[1]

        return minimize(problem, 0.0, duals, optax.adam(0.01), 0, inputs=inputs)

    for steps in (300, 3000):
        skewed = np.random.default_rng(0).exponential(3, (10, steps)) - 3
        shakes = np.vstack([np.zeros((1, steps)), 0.1 * noise(10, steps), noise(10, steps), skewed])
        inputs = np.stack([np.stack([np.full_like(shakes, pull), shakes], -1) for pull in (2.0, 0.5)]).reshape(
            -1, steps, 2
        )
        path, duals = train(jax.tree.map(lambda x: np.stack([x] * 62), alx.at_most(1.0, method=method)), inputs)
        reports = [alx.report(jax.tree.map(lambda x, i=i: x[i], jax.device_get(duals))) for i in range(62)]
        # A run that really stays outside, as some do under the heaviest noise, has earned its finding.
        healthy = [report for report, x in zip(reports, path, strict=True) if x[-steps // 5 :].mean() < 1.1]
        assert len(healthy) >= 31 and not [report.findings for report in healthy if report.findings]
    assert reports[0].feasible and reports[31].feasible
    assert len(healthy) >= 45 and sum(report.feasible is False for report in healthy) <= 1


def test_residuals_that_have_all_but_vanished_are_no_conflict():
    falling = np.maximum(6 * 0.9 ** np.arange(1000), 2e-3)[:, None] * [1, -1, 1]
    report = alx.report(seen(falling, 0.0, make=alx.equal_to, multiplier=5.0))
    assert report.feasible is False and report.findings and "conflict" not in str(report)
