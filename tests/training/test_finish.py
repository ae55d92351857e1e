import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import alx
from alx import rates
from tests.helpers import close

finish = functools.partial(alx.finish, progress=False)
slow = pytest.mark.slow


def people(rows, seed=0):
    """Three features, of which the first is higher in group 1."""
    random = np.random.default_rng(seed)
    group = random.integers(2, size=rows)
    return (random.normal(size=(rows, 3)) + np.outer(group, [1, 0, 0])).astype(np.float32), group


W, (X, GROUP) = np.array([0.5, 1.0, 0.0], np.float32), people(2000)


def parity(w, batch=(X, GROUP)):
    return rates.demographic_parity(batch[0] @ w, batch[1])


def hard_gap(w):
    positive = X @ np.asarray(w) > 0
    return positive[GROUP == 1].mean(0) - positive[GROUP == 0].mean(0)


def test_smooth_bounds_end_at_scipys_nearest_point():
    start, axes = np.array([2.0, 1.5, 1.0]), np.array([1.0, 9.0, 0.25])
    constraints = [
        optimize.NonlinearConstraint(lambda w: axes @ w**2, -np.inf, 1),
        optimize.LinearConstraint([1, 0, -1], 0.1, 0.1),
        optimize.LinearConstraint([0, 1, 0], -1),
    ]
    exact = optimize.minimize(lambda w: np.sum((w - start) ** 2), start, constraints=constraints).x
    duals, lines = [alx.at_most(1.0), alx.equal_to(0.1), alx.at_least(-1.0)], []
    w, report = alx.finish(start, lambda w: [axes @ w**2, w[0] - w[2], w[1]], duals, progress=lines.append)
    close(w, exact, 0.01)
    assert report.feasible and axes @ np.asarray(w) ** 2 <= 1
    assert "2 outside" in lines[0] and "none outside" in lines[-1]


def test_a_hard_gap_ends_just_inside():
    w, report = finish(W, parity, alx.between(-0.05, 0.05))
    assert hard_gap(W) > 0.15 and 0.045 < hard_gap(w) <= 0.05 and report.feasible
    rays = np.random.default_rng(0).normal(W, 0.4, (3000, 3))  # Only the direction of w matters.
    distances = np.linalg.norm(np.cross(rays, W), axis=1) / np.linalg.norm(rays, axis=1)
    assert np.linalg.norm(w - W) < 1.25 * distances[abs(hard_gap(rays.T)) <= 0.05].min()


@slow
@pytest.mark.parametrize("steepness", [1e-3, 1e3])
@pytest.mark.parametrize("dual", [alx.between(-0.05, 0.05), alx.equal_to(0.05)], ids=["between", "equal_to"])
def test_the_size_of_a_surrogate_does_not_matter(steepness, dual):
    def values(w):
        return alx.Measurement(parity(w).value, steepness * parity(w).surrogate)

    w, report = finish(W, values, dual, tolerance=0.002)
    assert report.feasible and 0.04 < hard_gap(w) <= 0.052


@slow
def test_masked_and_integer_leaves_stay_and_dtypes_are_kept():
    params = {"free": jnp.ones(2, jnp.bfloat16), "fixed": np.ones(1, np.float32), "count": 3}

    def total(p):
        return p["free"].astype(float).sum() + p["fixed"].sum()

    new, report = finish(params, total, alx.at_most(2.3), mask={"free": True, "fixed": False, "count": True})
    assert (new["free"].dtype, new["fixed"], new["count"]) == (jnp.bfloat16, 1, 3)
    assert report.feasible and 2.28 < total(new) <= 2.3


def test_a_model_inside_is_not_moved(capsys):
    state = alx.constrained(optax.sgd(0.1), jnp.sum, alx.at_most(2.0)).init(W)
    w, report = alx.finish(W, jnp.sum, state)
    assert report.feasible and np.array_equal(w, W) and "none outside" in capsys.readouterr().err


def test_an_impossible_bound_returns_the_given_model_and_says_how_near_it_came():
    start = np.array([2.0, 1.0])
    w, report = finish(start, lambda w: (w**2).sum() + 1, alx.at_most(0.5))
    assert w is start and report.feasible is False and report.constraints["constraint"].value == 6
    assert "did not reach" in report.findings[-1] and not report.restoration.conflicts
    close(report.restoration.excess["constraint"], 0.5, 0.01)


@slow
def test_a_step_out_of_the_domain_is_shortened():
    w, report = finish(100.0, jnp.log, alx.at_most(0.0))
    assert report.feasible and 0.98 < w <= 1


@slow
@pytest.mark.parametrize("values", [lambda w: w.sum() * jnp.nan, lambda w: jnp.sign(w).sum()], ids=["nan", "flat"])
def test_values_that_give_no_direction_leave_the_model_alone(values):
    w, report = finish(W, values, alx.at_most(0.0))
    assert np.array_equal(w, W) and not report.feasible and "did not reach" in report.findings[-1]


def pieces(*columns):
    """Unequal batches, most of which lack a group."""
    order = np.argsort(GROUP)
    return zip(*(np.split(column[order], [600, 1200, 1800]) for column in columns), strict=True)


@slow
@pytest.mark.parametrize("confidence", [None, 0.9])
def test_batches_are_pooled_as_one(confidence):
    def values(w, batch):
        size = (batch[0] @ w) ** 2
        return {"gap": parity(w, batch), "size": size.mean() if confidence is None else alx.mean(size)}

    duals = {"gap": alx.between(-0.1, 0.1), "size": alx.at_most(1.0)}
    w, report = finish(W, values, duals, confidence, batches=pieces(X, GROUP))
    assert report.feasible and hard_gap(w) <= 0.1 and np.mean((X @ w) ** 2) <= 1
    if confidence is None:
        close([report.constraints[name].value for name in duals], [hard_gap(w), np.mean((X @ w) ** 2)], 1e-5)
        close(w, finish(W, values, duals, batches=[(X, GROUP)])[0], 0.01)


@slow
def test_indexed_rows_end_at_the_nearest_point():
    def values(w, batch):
        return alx.Measurement(batch[0] @ w, index=batch[1])

    exact = optimize.minimize(
        lambda w: np.sum((w - W) ** 2), np.zeros(3), constraints=optimize.LinearConstraint(X.astype(float), ub=2.5)
    ).x
    w, report = finish(W, values, alx.at_most(2.5, shape=2000), batches=pieces(X, np.arange(2000)))
    assert report.feasible and np.sum(X @ W > 2.5) > 30
    close(w, exact, 0.01)


@slow
def test_rows_that_are_never_measured_are_not_called_feasible():
    w, report = finish(W, lambda w: alx.Measurement(w[:2], index=[0, 1]), alx.at_most(0.25, shape=3))
    close(w, [0.25, 0.25, 0], 0.01)
    assert report.feasible is None


@slow
def test_confidence_leaves_room_and_noise_cannot_be_used_to_pass():
    """Of 300 features only the first differs between the groups, and it may not move: the true gap stays large."""
    noise = np.random.default_rng(1).normal(size=(2000, 300)).astype(np.float32)

    def values(w):
        return rates.demographic_parity(2 * X[:, 0] - 1 + noise @ w, GROUP)

    def true_gap(w):
        return 2 * stats.norm.cdf(1 / np.hypot(2, np.linalg.norm(w))) - 1

    dual, start = alx.between(-0.3, 0.3), np.zeros(300, np.float32)
    fitted, report = finish(start, values, dual)
    assert report.feasible and true_gap(fitted) > 0.3
    w, report = finish(start, values, dual, 0.95)
    assert report.feasible and true_gap(w) <= 0.3


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (jnp.sum, {"confidence": 0.9}, "does not say how uncertain"),
        (lambda w: alx.Measurement(w.sum(), standard_error=0.1), {"confidence": 0.9}, "standard_error.*alx.mean"),
        (lambda w: parity(w).replace(surrogate=w.sum()), {"confidence": 0.9}, "cannot be split"),
        (lambda w, b: parity(w, b).replace(value=w.sum()), {"batches": [(X, GROUP)] * 2}, "cannot be pooled"),
        (parity, {"batches": {"x": X}}, r"list of batches.*\[batch\]"),
        (parity, {"batches": iter([])}, "empty"),
        (lambda w: w, {}, r"terms has shape \(3,\)"),
        (0.5, {}, "must be a function"),
    ],
)
def test_what_cannot_be_finished_is_refused_by_name(values, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        finish(W, values, alx.at_most(0.0), **options)


def test_it_is_refused_under_jit():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: finish(w, jnp.sum, alx.at_most(0.0))[0])(W)
