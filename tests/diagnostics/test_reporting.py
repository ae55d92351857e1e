import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests.helpers import close, descend, feed, feed_many, minimize, p1, toward


def noisy(x, e):
    return 0.5 * (x - 2) ** 2, x + 0.1 * e


def test_statuses_of_given_values():
    duals = {"a": alx.at_most(1), "b": alx.at_least(1), "c": alx.equal_to(1), "d": alx.between(-1, 1)}
    report = alx.report(duals, {"a": 0.5, "b": 0.9999, "c": 0.9, "d": -1.5})
    assert [v.status for v in report.constraints.values()] == ["slack", "binding", "violated", "violated"]
    close(np.array([v.value for v in report.constraints.values()]), [0.5, 0.9999, 0.9, -1.5])
    assert report.feasible is False
    assert alx.report(duals, {"a": 0, "b": 1, "c": 0.9, "d": 0}, tolerance={"c": 0.2}).feasible is True
    assert alx.report(duals["b"], 0.9999, tolerance=0).feasible is False
    assert alx.report(duals["a"], np.nan).feasible is False


def test_nothing_to_judge():
    assert alx.report(alx.at_most(1)).feasible is None
    assert alx.report(alx.at_most(1), alx.Measurement(5.0, weight=0)).feasible is None
    assert alx.report(alx.projected(optax.sgd(0.1), jnp.sum).init(1.0)).feasible is None
    assert alx.report(feed(alx.at_most(1), [-1.0] + [np.nan] * 5)).feasible is None


@pytest.mark.parametrize(("mean", "status"), [(-0.5, "slack"), (0.0, "binding"), (0.5, "violated")])
def test_noise_is_allowed_for(mean, status):
    noise = np.random.default_rng(0).normal(size=(2000, 50))
    dual, _ = feed_many(alx.init(np.zeros(50)), jnp.asarray(mean + noise))
    verdict = alx.report(dual).constraints["constraint"]
    assert verdict.counts[status] >= 49
    assert 0.05 < verdict.uncertainty < 0.09  # A mean with a memory of 100 has a standard error of 0.071.


def test_an_exact_violation_is_not_excused_as_noise():
    for history in ([10.0, 5.0, 2.5], 2.0 ** np.arange(40), [0.5]):
        assert alx.report(feed(alx.init(0.0), history)).feasible is False


@pytest.mark.parametrize("optimizer", [optax.sgd(0.01), optax.adam(0.01)], ids=["sgd", "adam"])
@pytest.mark.parametrize("method", [alx.methods.auto(), alx.methods.phr()], ids=["auto", "phr"])
def test_it_is_quiet_on_healthy_runs(method, optimizer):
    def problem(x, e):
        return 0.5 * jnp.sum((x - 2) ** 2), x + jnp.array([0, 0, 0.1, 1.0, 0.1]) * e

    duals = alx.at_most([1.0, 3, 1, 1, 3], method=method)
    for steps in (300, 3000):
        report = alx.report(minimize(problem, np.zeros(5), duals, optimizer, steps)[1])
        assert not report.findings
    assert report.feasible and report.constraints["constraint"].counts == {"slack": 2, "binding": 3}


@pytest.mark.parametrize(
    ("problem", "dual", "options", "words"),
    [
        (
            lambda x, e: (p1(x, e)[0], jax.lax.stop_gradient(x)),
            alx.at_most(1.0),
            {},
            "keeps growing.*no gradient",
        ),
        (p1, alx.at_most(1.0, method=alx.methods.pid(max_multiplier=0.5)), {}, "at its cap"),
        (
            lambda x, _: (-x, x),
            alx.at_most(1.0, method=alx.methods.lagrangian()),
            {},
            "oscillates.*proportional",
        ),
        (p1, alx.init(1.0), {}, "observed 4000 times but never updated"),
        (noisy, alx.init(1.0, relax=False), {"force": True}, "relax=False"),
    ],
)
def test_it_names_trouble(problem, dual, options, words):
    (finding,) = alx.report(minimize(problem, 0.0, dual, optax.sgd(0.01), 4000, **options)[1]).findings
    assert re.search(words, finding)


def test_it_names_skips():
    (finding,) = alx.report({"gap": feed(alx.at_most(1), [0.0, np.nan, 0.0])}).findings
    assert finding.startswith("gap: skipped 1 observations")


def test_a_million_rows_take_a_line():
    dual = feed(alx.init(np.zeros(10**6)), [alx.Measurement([-1.0, 2.0], index=[3, 77])], force=True)
    lines = str(alx.report(dual)).splitlines()
    assert len(lines) == 3 and "1 violated, 1 slack, 999,998 unknown; worst is [77]" in lines[1]
    assert alx.report(dual, alx.Measurement([-1.0], index=[77])).feasible


def test_optimizer_states_are_searched():
    inner = alx.projected(optax.sgd(0.1), lambda x: x[0])
    tx = optax.apply_if_finite(alx.constrained(inner, lambda x: {"cap": x[1]}, {"cap": alx.at_most(1.0)}), 3)
    _, state = descend(tx, toward([2.0, 2.0]), [0.0, 0.0], 1000)
    report = alx.report(state)
    assert {name: v.status for name, v in report.constraints.items()} == {
        "cap": "binding",
        "projection": "binding",
    }
    assert alx.report(state, {"cap": 2.0}).feasible is False
    metrics = jax.jit(alx.metrics)(state)
    close(
        np.array([metrics[key] for key in ("cap/value", "cap/multiplier", "projection/residual")]),
        [1, 1, 0],
        1e-3,
    )


def test_refusals():
    with pytest.raises(ValueError, match="holds no state of alx"):
        alx.report(optax.adam(0.1).init(1.0))
    with pytest.raises(TypeError, match="use alx.metrics"):
        jax.jit(alx.report)(alx.at_most(1))
    with pytest.raises(ValueError, match=r"tolerance names \['b'\]"):
        alx.report({"a": alx.at_most(1)}, tolerance={"b": 1})


@pytest.mark.parametrize(("ratio", "steps"), [(-1.2, 100), (-1.05, 600), (1.5, 20)])
def test_divergence_is_not_excused_as_noise(ratio, steps):
    dual, _ = feed_many(alx.equal_to(1.0), jnp.asarray(ratio ** np.arange(steps) - 2))
    report = alx.report(dual)
    assert report.feasible is False and not report


def test_a_few_noisy_observations_settle_nothing():
    assert alx.report(feed(alx.at_most(1.0), [2.0, -3.0])).feasible is None


def test_an_infeasible_problem_shows_through_noise():
    def problem(x, e):
        return p1(x, e)[0], x**2 + 0.5 * e

    report = alx.report(minimize(problem, 0.0, alx.at_most(-0.1), optax.adam(0.01), 3000)[1])
    assert report.feasible is False and "infeasible" in str(report)


def test_false_alarms_are_rare_on_healthy_noisy_runs():
    def run(noise):
        return minimize(noisy, 0.0, alx.at_most(1.0), optax.adam(0.01), 0, inputs=noise)[1]

    random = np.random.default_rng(0)
    duals = jax.vmap(run)(np.vstack([random.normal(size=(50, 1500)), random.exponential(3, (50, 1500)) - 3]))
    reports = [alx.report(jax.tree.map(lambda leaf, i=i: leaf[i], jax.device_get(duals))) for i in range(100)]
    assert sum(report.feasible is False or bool(report.findings) for report in reports) <= 2
