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
SPIKED = np.repeat([1.0, 100.0, 0.0], [100, 5, 45])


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
        r"best value seen is 1\.5\. .*may be infeasible: loosen it to what was reached.$",
    ),
    "barely infeasible": (partial(seen, 1.01 + 0.9**T, multiplier=RISING, loss=9), "may be infeasible"),
    "a drift that may be noise": (
        partial(seen, 1.5 + 3 * 0.8**T - T / 1200 + 0.01 * (-1) ** T, multiplier=RISING, loss=1),
        "levelled off",
    ),
    "no loss to go by": (
        partial(seen, 1.5 + 3 * 0.9**T, multiplier=RISING),
        "may be infeasible.*give observe the loss",
    ),
    "met before": (partial(seen, [0.5] * 50 + [9] * 50 + [3] * 500, multiplier=5, loss=1), "seen is 0.5. So it can be"),
    "diverging": (partial(seen, 1.5 ** T[:30]), "growing fast"),
    "oscillating": (partial(seen, 1 + np.sin(T / 6), multiplier=1), "oscillates"),
    "drowned": (partial(seen, 1 + 0 * T, multiplier=1e7, loss=1), r"1e\+07 drowns a loss of 1"),
    "spiked": (partial(seen, 0.5 + 0 * T, multiplier=SPIKED), "spiked to 100 from about 1"),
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
    "briefly active": partial(seen, 0.5 + 0 * T, multiplier=SPIKED // 100),
    "overshooting": partial(seen, np.minimum(T / 50, 1.5), multiplier=1e-3, loss=1),
    "only just outside": partial(seen, [0.5] * 145 + [3] * 5, multiplier=1e-3, loss=1),
    "ringing down": partial(seen, 1 + 0.96**T * np.sin(T / 6), multiplier=1),
    "one slow swing": partial(seen, 1 + np.sin(T / 15), multiplier=1),
    "swinging far inside": partial(seen, -2 + np.sin(T / 6)),
    "noisy": partial(seen, 1 + noise(150), multiplier=abs(noise(150)), loss=1),
    "one outlier": partial(seen, [*(0.1 * noise(149)), 50]),
    "a high price": partial(seen, 1 + 0 * T, multiplier=1e4, loss=1),
    "a new level": partial(seen, 1 + 0 * T, multiplier=np.repeat([1.0, 100.0], [140, 10])),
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
    sound, constant = (alx.rates.demographic_parity(f(noise(32)), groups) for f in (jnp.asarray, wrong))
    assert constant.value == 0 and "every prediction is one class" in only_finding(dual, constant)
    violations = [alx.penalty(dual, gap)[1] for gap in (constant, sound, constant)]
    assert "one class" in only_finding(feed(dual, violations[:1]))
    assert not alx.report(feed(dual, violations), sound).findings
    assert "one class" in only_finding(feed(dual, violations + violations[:1] * 30))


@pytest.mark.slow
def test_an_infeasible_bound_is_certain_only_where_auto_has_read_gradients():
    def terms(x, _):
        return 0.5 * (x - 2) ** 2 + 1000, x**2 + 1

    def step(carry, _):
        x, opt_state, dual = carry
        _, grad, dual = alx.value_and_grad(terms)(x, dual, None)
        update, opt_state = optimizer.update(grad, opt_state)
        return (x + update, opt_state, dual), None

    optimizer, start, dual = optax.adam(0.02), jnp.ones(()), alx.at_most(0.5)
    finding = only_finding(jax.lax.scan(step, (start, optimizer.init(start), dual), length=600)[0][2])
    assert re.search(r"seen is 1(\.00\d)?\. .*may be infeasible", finding) and "value_and_grad" not in finding
    finding = only_finding(minimize(lambda x, e: (p1(x, e)[0], x**2 + 1), 1.0, dual, optimizer, 600)[1])
    assert re.search("either .* too small, or .* infeasible.*alx.value_and_grad", finding)


def noisy(x, e):
    return 0.5 * (x - 2) ** 2, x + 0.1 * e


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "dual", "steps", "words"),
    [
        (lambda x, e: (p1(x, e)[0], jax.lax.stop_gradient(x)), alx.at_most(1.0), 2000, "no gradient"),
        (p1, alx.at_most(1.0, method=alx.methods.pid(max_multiplier=0.5)), 2000, "at its cap"),
        (p1, alx.at_most(-1.0, method=alx.methods.lagrangian(optax.sgd(1e-5))), 150, "still too small"),
        (lambda x, _: (-x, x), alx.at_most(1.0, method=alx.methods.lagrangian()), 4000, "oscillates"),
        (noisy, alx.init(1.0, relax=False), 4000, "relax=False"),
        (
            lambda x, e: (p1(x, e)[0], (x + 1) ** 2 + 1),
            alx.at_most(0.5, method=alx.methods.phr()),
            2000,
            r"seen is 1(\.0\d*)?\. .*infeasible",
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
