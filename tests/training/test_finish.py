import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import alx
from alx import rates
from benchmarks import finishing
from tests.helpers import close, x64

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


def test_the_units_of_the_parameters_do_not_matter():
    def terms(w):
        return (w[0] - 2) ** 2 + (1000 * w[1] - 1) ** 2, w.sum()

    w, report = finish(np.array([1.01, 0.001]), terms, alx.at_most(1.0))
    assert report.feasible and not report.findings and 1.002 <= terms(w)[0] < 1.01
    close([report.restoration.loss_before, report.restoration.loss_after], [0.9801, terms(w)[0]], 1e-5)
    assert "took the loss from 0.9801 to 1.00" in str(report)


def test_a_regression_in_raw_units_ends_at_the_constrained_least_squares_solution():
    random = np.random.default_rng(0)
    x = np.column_stack([random.uniform(20, 70, 500), random.lognormal(10.5, 0.5, 500), np.ones(500)])
    y = x @ [0.02, 2e-5, -1] + 0.25 * random.normal(size=500)
    free, direction = np.linalg.lstsq(x, y)[0], np.linalg.solve(x.T @ x, [1, 1, 0])
    bound = 0.8 * free[:2].sum()
    exact = free - direction * (free[:2].sum() - bound) / direction[:2].sum()

    def terms(w):
        return ((x @ w - y) ** 2).mean(), w[:2].sum()

    w, report = finish(free, terms, alx.at_most(bound))
    assert report.feasible and 1.03 * terms(free)[0] < terms(w)[0] < 1.01 * terms(exact)[0]


@slow
@pytest.mark.parametrize(("kind", "outside"), [("squares", 0.2), ("logistic", 0.2), ("squares", 0.01)])
def test_convex_problems_end_within_a_hundredth_of_scipys_loss(kind, outside):
    terms, optimum = finishing.convex_problem(kind, seed=100)
    w, report = finish(optimum(0.5 * (1 + outside))[0], terms, alx.at_most(0.5, shape=3))
    assert report.feasible and terms(np.asarray(w), np)[0] < 1.01 * optimum(0.5)[1]


def test_it_does_not_go_on_training():
    """Moving w₀ to its bound costs 0.21, and training w₁ would gain 25."""
    w, report = finish(np.array([1.1, 0.0]), lambda w: ((w[0] - 2) ** 2 + (w[1] - 5) ** 2, w[0]), alx.at_most(1.0))
    assert report.feasible and w[1] < 1 and report.restoration.loss_after < 1.001 * report.restoration.loss_before


@pytest.mark.parametrize(
    ("result", "duals", "sees_loss"),
    [
        (lambda w: (w[0], w[1]), (alx.at_most(1.0), alx.at_most(2.0)), False),
        (lambda w: (w @ w, (w[0], w[1])), (alx.at_most(1.0), alx.at_most(2.0)), True),
        (lambda w: (w[0], w[1:]), (alx.at_most(1.0), alx.at_most(2.0, shape=2)), False),
        (lambda w: (w[0], w[1]), alx.at_most(1.0, shape=2), False),
        (lambda w: (w @ w, w[:2]), alx.at_most(1.0, shape=2), True),
    ],
)
def test_a_pair_of_values_is_not_mistaken_for_a_loss_and_a_value(result, duals, sees_loss):
    _, report = finish(W, result, duals)
    assert report.feasible and report.restoration.loss_before == (1.25 if sees_loss else None)


def test_the_values_alone_may_be_given_by_keyword():
    w, report = finish(np.array([3.0, 4.0]), values_fn=jnp.linalg.norm, duals=alx.at_most(1.0))
    close(w, [0.6, 0.8], 0.01)
    assert "did not see the loss" in str(report) and not report.findings


def on_simplex(w):
    return w.sum() - 1


def test_the_constraint_of_a_projection_in_the_state_is_kept():
    start = np.array([0.55, 0.45], np.float32)
    tx = alx.constrained(alx.projected(optax.sgd(0.1), on_simplex), lambda w: w[0], alx.at_most(0.5))
    w, report = finish(start, lambda w: w[0], tx.init(start))
    close(w, [0.5, 0.5], 0.002)
    close(w.sum(), 1, 1e-6)
    assert report.feasible and w[0] <= 0.5 and report.constraints["projection"].status == "binding"


@pytest.mark.slow
def test_on_a_sphere_inside_a_partition_it_ends_at_the_least_loss_and_heeds_its_mask():
    weights, target = np.array([1.0, 30.0, 1.0]), np.array([1.0, 0.3, 0.3])

    def loss(w):
        return weights @ (w - target) ** 2

    def optimum(bound):
        sphere = {"type": "eq", "fun": lambda w: w @ w - 1}
        return optimize.minimize(loss, target, bounds=[(None, bound)] + [(None, None)] * 2, constraints=sphere).x

    def unit_norms(params):
        return jax.tree.map(lambda leaf: leaf @ leaf - 1, params)

    start = {"w": jnp.float32(optimum(0.7)), "frozen": jnp.array([0.6, 0.8]), "other": jnp.array([3.0, 4.0])}
    labels = {"w": "held", "frozen": "held", "other": "free"}
    inner = optax.partition({"held": alx.projected(optax.sgd(0.1), unit_norms), "free": optax.sgd(0.1)}, labels)
    state = alx.constrained(inner, lambda p: p["w"][0], alx.at_most(0.6)).init(start)
    mask = {"w": True, "frozen": False, "other": True}
    params, report = finish(start, lambda p: (loss(p["w"]), p["w"][0]), state, mask=mask)
    assert report.feasible and loss(params["w"]) < 1.01 * loss(optimum(0.6))
    close(params["w"] @ params["w"], 1, 1e-6)
    assert params["frozen"].tolist() == start["frozen"].tolist() and params["other"].tolist() == [3, 4]


def test_projections_built_alike_have_states_of_one_type():
    def state(radius):
        return jax.tree.structure(alx.projected(optax.sgd(0.1), lambda w: w @ w - radius).init(jnp.ones(2)))

    assert state(1.0) == state(1.0) != state(2.0)


@pytest.mark.parametrize("change", ["arguments", "function", "pickle", "map_params"])
def test_a_projection_whose_state_lacks_its_present_constraint_is_refused(change):
    def built(constraint):
        return alx.projected(optax.identity(), constraint)

    w, tx = jnp.array([0.55, 0.45]), built(lambda w, total=1.0: w.sum() - total)
    state = {
        "arguments": lambda: jax.jit(tx.update)(w, tx.init(w), w, constraint_args=(2.0,))[1],
        "function": lambda: jax.jit(built(lambda w: w.sum() - 2).update)(w, tx.init(w), w)[1],
        "map_params": lambda: optax.tree.map_params(tx, lambda x: x, tx.init(w)),
        "pickle": lambda: pickle.loads(pickle.dumps(tx.init(w))),
    }[change]()
    with pytest.raises(ValueError, match="constraint of projected.*alx.project"):
        finish(w, lambda w: w[0], alx.ConstrainedState(alx.at_most(0.5), 0, state))


def test_a_search_on_a_few_batches_is_corrected_by_the_others():
    """The first two batches alone would put the bound at w = 1/3. On all of them it is at 1/2."""
    batches, calls = [np.full(1, slope) for slope in [3.0, 3.0] + [2.0] * 36 + [1.0, 1.0]], []

    def terms(w, slope):
        jax.debug.callback(lambda: calls.append(None))
        return (w - 2) ** 2, jnp.mean(w * slope)

    w, report = finish(0.55, terms, alx.at_most(1.0), batches=batches, search_batches=2)
    assert report.feasible and 0.48 < w <= 0.5 and len(calls) < 20 * len(batches)
    close(report.constraints["constraint"].value, 2 * w, 1e-6)


def test_conflicting_bounds_are_named_with_what_each_can_reach():
    def terms(w):
        return w @ w, {"right": (w[0] - 1) ** 2 + 0.25, "left": (w[0] + 1) ** 2 + 0.25, "other": w[1]}

    start, duals = np.array([0.1, 1.0]), dict.fromkeys(["right", "left", "other"], alx.at_most(0.8))
    w, report = finish(start, terms, duals)
    (conflict,), finding = report.restoration.conflicts, report.findings[0]
    assert w is start and report.feasible is False and set(conflict) == {"left", "right"}
    close(list(conflict.values()), 2 * [(2 - 0.55**0.5) ** 2 + 0.25], 0.005)
    assert "left and right conflict" in finding and "can reach 1.83" in finding and "other " not in finding


@slow
def test_two_conflicts_among_the_elements_of_an_array_are_told_apart():
    def values(w):
        return jnp.stack([w[0], 3 - w[0], w[2], w[1], 4 - w[1]])

    _, report = finish(np.full(3, 1.5), values, alx.at_most(1.0, names=list("abcde")))
    found = {name: round(value, 2) for conflict in report.restoration.conflicts for name, value in conflict.items()}
    assert sorted(map(len, report.restoration.conflicts)) == [2, 2]
    assert found == {"constraint[a]": 2, "constraint[b]": 2, "constraint[d]": 3, "constraint[e]": 3}


def test_a_cap_on_tied_scores_survives_rounding_to_16_bits():
    random = np.random.default_rng(0)
    x = np.column_stack([random.random((2000, 3)) < 0.5, np.ones(2000)]).astype(np.float32)
    start = np.array([1.3, 0.9, 0.7, -1.45], np.float32)
    label = x @ start + random.logistic(size=2000) > 0

    def terms(w):
        return jnp.logaddexp(0, (1 - 2 * label) * (x @ w)).mean(), rates.false_positive_rate(x @ w, label)

    w, report = finish(start, terms, alx.at_most(0.2))
    assert report.feasible and report.restoration.formats == ("float16", "bfloat16")
    for dtype in ("float32", "float16", "bfloat16"):
        assert 0 < np.mean((x @ np.asarray(w).astype(dtype).astype(float))[~label] > 0) <= 0.2 < terms(start)[1].value


@slow
@pytest.mark.parametrize("seed", range(100, 104))
def test_parity_with_tied_scores_is_met_about_as_cheaply_as_by_two_thresholds(seed):
    start, terms, best = finishing.tied_problem(seed)
    w, report = finish(start, terms, alx.between(-0.03, 0.03))
    assert report.feasible and abs(terms(w)[1].value) <= 0.03 and terms(w)[0] < 1.05 * best


@slow
@pytest.mark.parametrize("seed", range(4))
def test_a_gap_that_a_small_group_can_only_jump_over_is_closed_by_the_other_rate(seed):
    """A rate over 4 rows is a multiple of 0.25, so the overall rate must leave 0.6 for within 0.03 of one."""
    random, group = np.random.default_rng(seed), np.repeat(range(4), [4, 8, 488, 1500])
    x = np.column_stack([random.normal(size=(2000, 5)), np.eye(4)[group]]).astype(np.float32)
    start = np.float32([1, 0, 0, 0, 0, 0.25, 0.25, 0.25, 0.25])
    chance = 1 / (1 + np.exp(-x @ start))

    def terms(w):
        loss = optax.sigmoid_binary_cross_entropy(x @ w, chance).mean()
        return loss, rates.demographic_parity(x @ w, group, num_groups=4, overall=True)

    w, report = finish(start, terms, alx.between(-0.0301, 0.0301, shape=4))
    positive = x @ np.asarray(w) > 0
    assert report.feasible and abs(np.bincount(group, positive) / np.bincount(group) - positive.mean()).max() < 0.0301
    # Moving every threshold until the overall rate is 0.72 costs this much. The small groups add little.
    assert terms(w)[0] < terms(start + np.repeat(np.float32([0, 0.34]), [5, 4]))[0]


@slow
def test_a_value_is_not_brought_inside_by_making_it_absent():
    """No threshold has a precision of 0.9, and with no positive prediction there is no precision."""
    start, score = np.float32(0), np.linspace(-1, 1, 40)
    w, report = finish(start, lambda w: rates.precision(score + w, np.arange(40) % 2 == 0), alx.at_least(0.9))
    assert w is start and report.feasible is False


def test_terms_may_be_an_object_that_cannot_be_hashed():
    @dataclasses.dataclass
    class Product:
        other: np.ndarray

        def __call__(self, w):
            return w @ self.other

    assert finish(W, Product(np.ones(3)), alx.at_most(2.0))[1].feasible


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


@pytest.mark.parametrize(("reduce", "data"), [(jnp.max, X), (jnp.sum, X), (jnp.sum, np.ones_like(X))])
def test_a_maximum_or_a_sum_is_not_averaged_over_batches(reduce, data):
    with pytest.raises(ValueError, match=r"not a mean.*For a sum.*index="):
        finish(W, lambda w, batch: reduce(batch @ w), alx.at_most(3.5), batches=np.split(data, 20))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_prng_key_is_not_taken_for_the_rows(make_key):
    def terms(w, batch):
        key, x = batch
        return w * x.mean(), w * (x + jax.random.normal(key, x.shape)).mean()

    keys, columns = [make_key(0), make_key(1)], [np.full(990, 2, np.float32), np.zeros(10, np.float32)]
    noise = np.concatenate([jax.random.normal(key, x.shape) for key, x in zip(keys, columns, strict=True)]).mean()
    _, report = finish(1.0, terms, alx.at_most(5.0), batches=zip(keys, columns, strict=True))
    close([report.restoration.loss_before, report.constraints["constraint"].value], [1.98, 1.98 + noise], 1e-5)


def test_a_loader_may_reuse_its_buffer():
    def loader(buffer):
        for start in range(0, 40, 10):
            buffer[:] = np.arange(start, start + 10)
            yield {"x": buffer}

    _, report = finish(1.0, lambda w, b: w * b["x"].mean(), alx.at_most(50.0), batches=loader(np.empty(10, np.float32)))
    close(report.constraints["constraint"].value, 19.5, 1e-5)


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


@slow
def test_a_sample_too_small_for_the_claim_leaves_the_model_unmoved_and_says_what_it_can_certify():
    random = np.random.default_rng(0)
    x, group = random.normal(size=(11_000, 3)).astype(np.float32), random.choice(4, 11_000, p=[0.6, 0.25, 0.1, 0.05])
    label = x @ W + random.logistic(size=11_000) > 1

    def terms(w):
        return jnp.logaddexp(0, (1 - 2 * label) * (x @ w)).mean(), rates.equalized_odds(
            x @ w, label, group, num_groups=4
        )

    w, report = finish(W, terms, alx.between(-0.02, 0.02, shape=(2, 6)), 0.95)
    assert w is W and not report.feasible and "finish(" not in str(report)
    tightest = 1.001 * np.abs(report.constraints["constraint"].certified).max()
    w, report = finish(W, terms, alx.between(-tightest, tightest, shape=(2, 6)), 0.95)
    assert w is W and report.feasible and tightest < 0.3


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
        (lambda w: (w, w.sum()), {}, "scalar loss"),
        (jnp.sum, {"mask": False}, "may move"),
    ],
)
def test_what_cannot_be_finished_is_refused_by_name(values, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        finish(W, values, alx.at_most(0.0), **options)


def test_it_is_refused_under_jit():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: finish(w, jnp.sum, alx.at_most(0.0))[0])(W)


def test_a_float64_solution_that_is_outside_by_rounding_keeps_its_digits():
    with x64():
        start = jnp.array([0.6, 0.8]) * (1 + 1e-12)
        w, report = alx.finish(start, lambda w: (-w @ jnp.array([3.0, 4.0]), w @ w), alx.at_most(1.0), progress=False)
        assert report.feasible and w @ w <= 1
        close(w, [0.6, 0.8], 1e-7)


def test_a_projection_is_judged_on_the_model_that_is_returned():
    start = jnp.array([2.0, 2.0])
    tx = alx.constrained(alx.projected(optax.sgd(0.1), lambda w: w.sum() - 1), lambda w: w[0] ** 2, alx.at_most(-1.0))
    w, report = finish(start, lambda w: w[0] ** 2, tx.init(start))
    assert w is start and (report.constraints["projection"].status, report.constraints["projection"].value) == (
        "violated",
        3,
    )


def test_the_loss_may_be_a_measurement():
    w, report = finish(1.1, lambda w: (alx.mean((w - np.array([1.0, 3.0])) ** 2), w), alx.at_most(1.0))
    assert report.feasible
    close(report.restoration.loss_after, (w - 2) ** 2 + 1)


@pytest.mark.parametrize("inner", ["jit", "callback"])
def test_a_second_call_sees_a_change_inside_a_compiled_function_or_a_callback(inner):
    def make(factors):
        if inner == "jit":
            return jax.jit(lambda w: jnp.mean(factors * w))
        return lambda w: w * jax.pure_callback(lambda: factors[0], jax.ShapeDtypeStruct((), factors.dtype))

    def terms(w):
        return (w - 3) ** 2, outside["value"](w)

    outside = {"value": make(np.ones(3, np.float32))}
    assert finish(0.9, terms, alx.at_most(1.0))[0] == 0.9
    outside["value"] = make(np.full(3, 2, np.float32))
    close(finish(0.9, terms, alx.at_most(1.0))[0], 0.5, 0.01)


@pytest.mark.parametrize("slopes", [[2.0, 1.0, 1.0, 1.0], [1.0, 1.0, 1.0, 2.0]])
def test_a_search_on_a_few_batches_meets_the_rows_that_they_lack(slopes):
    def terms(w, batch):
        return (w - 2) ** 2, alx.Measurement(w * batch["slope"], index=batch["row"])

    batches = [{"slope": np.array([slope]), "row": np.array([row])} for row, slope in enumerate(slopes)]
    w, report = finish(0.6, terms, alx.at_most(1.0, shape=4), batches=batches, search_batches=2)
    assert report.feasible and 0.49 < w <= 0.5


@pytest.mark.slow
def test_a_bound_that_conflicts_with_a_projection_is_not_reached():
    start = jnp.array([0.6, 0.48, 0.64])
    inner = alx.projected(optax.sgd(0.1), inequality=lambda w: 0.55 - w[0])
    state = alx.constrained(inner, lambda w: w[0], alx.at_most(0.5)).init(start)
    w, report = finish(start, lambda w: (jnp.sum((w - 1.5 * start) ** 2), w[0]), state)
    assert w is start and report.feasible is False
    close(report.restoration.excess["constraint"], 0.05, 1e-3)


@pytest.mark.slow
def test_a_leaf_that_a_projection_freezes_stays_and_a_move_onto_it_is_a_move():
    start, mask = {"a": 0.1, "b": 0.6, "c": 2.0}, {"a": True, "b": False, "c": True}
    inner = alx.projected(optax.sgd(0.1), lambda p: optax.tree.norm(p) ** 2 - 1, mask=mask)
    for bound in (0.0, 0.4):
        state = alx.constrained(inner, lambda p: p["a"], alx.at_least(bound)).init(start)
        p, report = finish(start, lambda p: (-p["b"] - p["c"], p["a"]), state)
        assert report.feasible and report.restoration.moved and p["b"] == np.float32(0.6)
        close(np.hypot(p["a"], p["c"]), 0.8)


@pytest.mark.slow
def test_the_state_of_an_nnx_optimizer_is_taken_as_it_is():
    from flax import nnx

    model = nnx.Linear(2, 1, use_bias=False, kernel_init=nnx.initializers.constant(0.5), rngs=nnx.Rngs(0))
    inner = alx.projected(optax.sgd(0.1), lambda p: p["kernel"][...].sum() - 1)
    tx = alx.constrained(inner, lambda p: p["kernel"][0, 0], alx.at_most(0.4))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model.kernel[...].sum())(model))
    assert alx.report(optimizer.opt_state).feasible is False
    close(alx.metrics(optimizer.opt_state)["constraint/value"], 0.5)
    model, report = finish(model, lambda model: model.kernel[0, 0], optimizer.opt_state)
    close(model.kernel[...][:, 0], [0.4, 0.6], 0.005)


def test_a_mask_may_freeze_all_that_a_projection_reads():
    start = {"unit": jnp.array([0.6, 0.8]), "head": jnp.array(1.2)}
    inner = alx.projected(optax.sgd(0.1), lambda p: p["unit"] @ p["unit"] - 1)
    state = alx.constrained(inner, lambda p: p["head"], alx.at_most(1.0)).init(start)
    p, report = finish(start, lambda p: p["head"], state, mask={"unit": False, "head": True})
    assert report.feasible and "projection" in report.constraints and 0.99 < p["head"] <= 1


@pytest.mark.parametrize(
    "value, start, dual",
    [
        (lambda q: jax.nn.relu(q - 35).sum(), 1.0, alx.at_most(2.0)),
        (lambda q: jax.nn.relu(q - 35).max(), 1.0, alx.at_most(2.0)),
        (jnp.min, 0.0, alx.at_least(1.0)),
    ],
)
def test_a_sum_or_an_extreme_that_is_flat_on_the_first_batch_or_at_the_start_is_refused(value, start, dual):
    with pytest.raises(ValueError, match="not a mean over the rows"):
        finish(start, lambda w, x: value(w * x), dual, batches=list(np.arange(1.0, 41).reshape(5, 8)))
