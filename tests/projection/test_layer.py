"""`project`: its points, its derivatives and its outcome."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

import alx
from tests.helpers import close
from tests.projection.families import in_cone, in_polytope, on_ellipsoid, polar_factor

slow = pytest.mark.slow


def sphere(x, radius=1.0):
    return x @ x - radius**2


def differences(function, x, step=1e-5):
    """The gradient of a float64 function, by central differences."""
    return np.array([function(x + shift) - function(x - shift) for shift in step * np.eye(len(x))]) / (2 * step)


def test_an_ellipsoid_from_near_and_far_with_its_derivatives():
    random = np.random.default_rng(0)
    xs = random.normal(size=(40, 6)) * np.geomspace(1e-2, 1e3, 40)[:, None]
    weights, probe = 10 ** random.uniform(-1, 1, (40, 6)), random.normal(size=6)

    def reading(x, weights):
        point, outcome = alx.project(x, lambda x, w: w @ x**2 - 1, constraint_args=(weights,))
        return probe @ point, (point, outcome)

    (by_x, by_weights), (points, outcomes) = jax.jit(jax.vmap(jax.grad(reading, (0, 1), has_aux=True)))(xs, weights)
    close(points, np.array(list(map(on_ellipsoid, xs, weights))), 1e-4)
    assert outcomes.converged.all() and outcomes.residual.max() < 1e-5
    for x, w, found in zip(xs, weights, zip(by_x, by_weights, strict=True), strict=True):
        expected = (
            differences(lambda x, w=w: probe @ on_ellipsoid(x, w), x),
            differences(lambda w, x=x: probe @ on_ellipsoid(x, w), w),
        )
        for actual, exact in zip(found, expected, strict=True):
            assert np.linalg.norm(actual - exact) < 2e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("rows", "columns"), [(3, 6), pytest.param(60, 10, marks=slow), pytest.param(100, 150, marks=slow)]
)
def test_a_polytope_with_repeated_rows_of_any_scale(rows, columns):
    @jax.jit
    def solve(x, normals, room, scales):
        def reading(x, room):
            inequality = lambda x: (scales * (normals @ x - room), (normals @ x - room)[:2])  # noqa: E731
            point, outcome = alx.project(x, inequality=inequality)
            return point.sum(), (point, outcome)

        return jax.grad(reading, (0, 1), has_aux=True)(x, room)

    for seed in range(8):
        random = np.random.default_rng(seed)
        x, normals, room = random.normal(size=columns), random.normal(size=(rows, columns)), random.uniform(size=rows)
        (by_x, by_room), (point, outcome) = solve(x, normals, room, 10 ** random.uniform(-4, 4, rows))
        exact = in_polytope(x, normals, room)
        close(point, exact, 1e-4)
        assert outcome.converged
        binding = normals @ exact - room > -1e-9
        weights = np.linalg.lstsq(normals[binding].T, np.ones(columns))[0]
        close(by_x, 1 - weights @ normals[binding], 1e-3)
        close(by_room[binding], weights, 1e-3)
        assert not by_room[~binding].any()
        # From straight behind the tip of a cone, the answer is the origin, which has no rounding of its own.
        _, (tip, outcome) = solve(behind := room @ normals, normals, 0 * room, np.ones(rows))
        assert np.linalg.norm(tip) < 1e-4 * np.linalg.norm(behind)
        assert outcome.converged


@slow
def test_a_whole_batch_of_quadratic_programs_is_called_converged():
    """Their binding rows are nearly dependent, so a solve's error is several times its tolerance."""
    random = np.random.default_rng(0)
    xs, (fixed, normals) = random.normal(size=(64, 100)), random.normal(size=(2, 50, 100))

    def solve(x):
        return alx.project(x, lambda x: fixed @ x, inequality=lambda x: normals @ x - 1)

    points, outcomes = jax.jit(jax.vmap(solve))(xs)
    assert outcomes.converged.all()
    plane = np.linalg.svd(fixed)[2][50:]
    close(points, np.array([in_polytope(plane @ x, normals @ plane.T, np.ones(50)) @ plane for x in xs]), 1e-4)


@slow
def test_the_simplex_agrees_with_optax():
    def simplex(x):
        return alx.project(x, lambda p: p.sum() - 1, inequality=jnp.negative)[0]

    xs = np.random.default_rng(0).normal(size=(9, 5)).astype(np.float32) * np.float32([[0.01], [1], [30]] * 3)
    readings = [
        jax.jit(jax.vmap(lambda x, f=f: (f(x), jax.grad(lambda x: jnp.cos(x + f(x)) @ f(x))(x))))(xs)
        for f in (simplex, optax.projections.projection_simplex)
    ]
    close(*readings, 1e-4)


@slow
def test_orthonormal_columns_are_the_polar_factor():
    def polar(w):
        u, _, vt = jnp.linalg.svd(w, full_matrices=False)
        return u @ vt

    def nearest(w):
        return alx.project(w, lambda w: w.T @ w - jnp.eye(10))[0]

    w, probe = np.random.default_rng(0).normal(size=(2, 30, 10))
    close(*(jax.jit(lambda w, f=f: (f(w), jax.vjp(f, w)[1](f(w) + probe)))(w) for f in (nearest, polar)), 1e-4)


@slow
def test_curved_equalities_and_inequalities_together_agree_with_scipy():
    def equality(x):
        return jnp.stack([x[0] * x[1] + jnp.exp(x[2]) - 2])

    def inequality(x):
        return jnp.stack([x @ x - 4, x[3] ** 4 - x[0], 0.1 - x[1]])

    constraints = [
        {"type": kind, "fun": jax.jit(lambda x, f=f: -f(x)), "jac": jax.jit(jax.jacfwd(lambda x, f=f: -f(x)))}
        for kind, f in (("eq", equality), ("ineq", inequality))
    ]
    xs = np.random.default_rng(0).normal(1, 1.5, size=(30, 4))
    points, outcomes = jax.jit(jax.vmap(lambda x: alx.project(x, equality, inequality=inequality)))(xs)
    assert outcomes.converged.all()
    for x, point in zip(xs, np.asarray(points, float), strict=True):
        half_square = lambda p, x=x: ((p - x) @ (p - x) / 2, p - x)  # noqa: E731
        found = optimize.minimize(half_square, point + 0.02, jac=True, constraints=constraints, tol=1e-7)
        close(point, found.x, 2e-3)


@slow
def test_a_start_on_an_axis_of_symmetry_does_not_end_at_a_farthest_point():
    point, outcome = jax.jit(lambda x: alx.project(x, lambda p: p[0] ** 2 - p[1]))(jnp.array([0.0, 2.0]))
    close(abs(point), [1.5**0.5, 1.5], 1e-5)
    assert outcome.converged


@slow
@pytest.mark.parametrize("copies", [1, 100], ids=["dense", "matrix-free"])
def test_contradictions_settle_between_with_finite_derivatives(copies):
    def reading(x):
        point, outcome = alx.project(x, inequality=lambda x: (1 - x, x + 3))
        return point.sum(), (point, outcome)

    gradient, (point, outcome) = jax.jit(jax.grad(reading, has_aux=True))(jnp.full(copies, 4.0))
    close((point, gradient, outcome.residual), (np.full(copies, -1), np.zeros(copies), 2), 1e-3)
    assert not outcome.converged


@slow
def test_a_solve_that_fails_says_so():
    @jax.jit
    @jax.vmap
    def solve(x, apart):
        return alx.project(x, lambda x: [sphere(x - jnp.array([side * apart, 0])) for side in (-1, 1)])

    starts = jnp.array([[0.5, 1], [0.5, 1], [0, 0], [np.nan, 1]])
    points, outcomes = solve(starts, jnp.array([0.6, 2, 0, 0]))  # They meet; they do not; no normal; no number.
    assert outcomes.converged.tolist() == [True, False, False, False]
    close(points[0], [0, 0.8])
    close(points[1], [0, 0], 0.1)
    chex.assert_tree_all_finite(points[:3])
    close(outcomes.residual[1:3], [3, 1], 0.05)


def test_any_pytree_a_mask_traced_integers_and_only_a_reverse_derivative():
    square = jax.custom_vjp(jnp.square)
    square.defvjp(lambda x: (square(x), x), lambda x, cotangent: (2 * x * cotangent,))

    @jax.jit
    def solve(radius, index):
        x = {"w": [3, np.float64(4)], "radius": radius, "unread": jnp.ones(2, jnp.bfloat16), "flag": True}
        mask = {name: name != "radius" for name in x}
        return alx.project(x, lambda p: square(jnp.stack(p["w"])[index]).sum() - p["radius"] ** 2, mask=mask)[0]

    point, pull = jax.vjp(lambda radius: (p := solve(radius, jnp.arange(2))) and (p["w"], p["unread"]), 2.0)
    close(point, ([1.2, 1.6], np.ones(2)))
    close(pull(point)[0], 2.0, 1e-5)  # The slope of ½‖w‖² = ½·radius².


@slow
def test_an_eager_call_is_clean_and_leaves_a_feasible_point_alone():
    with jax.debug_nans():
        close(jax.grad(lambda x: alx.project(x, inequality=sphere)[0][0])(jnp.array([3.0, 4])), [0.128, -0.096])
        point, outcome = alx.project(jnp.array([0.3, 0.4], jnp.bfloat16), inequality=sphere)
    assert point.dtype == jnp.bfloat16 and (point == jnp.array([0.3, 0.4], jnp.bfloat16)).all() and outcome.converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "both None"),
        ({"equality": sphere, "constraint_args": 2.0}, "must be a tuple"),
        ({"equality": 1}, "function"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        alx.project(jnp.ones(2), **options)


def with_jacobian(**constraints):
    """A function of x that gives the point, its Jacobian and whether it converged."""

    def solve(x):
        point, outcome = alx.project(x, **constraints)
        return point, (point, outcome.converged)

    jitted = jax.jit(jax.jacrev(solve, has_aux=True))

    def call(x):
        jacobian, (point, converged) = jitted(np.float32(x))
        return point, jacobian, converged

    return call


def test_the_unit_circle_from_inside():
    solve = with_jacobian(equality=sphere)
    for x in [[0.12, 0.16], [0.0122, 0], *np.outer(np.linspace(0.004, 1, 100), [0.6, 0.8])]:
        (point, jacobian, converged), length = solve(x), np.linalg.norm(x)
        close(point, np.divide(x, length), 1e-5)
        close(jacobian * length, np.eye(2) - np.outer(x, x) / length**2, 1e-3)
        assert converged


@slow
def test_a_derivative_that_cannot_be_computed_is_nan():
    """Every point of a sphere is equally near to its centre, where a norm has no gradient."""
    _, jacobian, converged = with_jacobian(equality=lambda p: (p @ p) ** 0.5 - 1)([0, 0])
    assert np.isnan(jacobian).all() and not converged


@slow
def test_the_derivative_of_the_polar_factor_of_small_matrices():
    random = np.random.default_rng(0)
    xs, probe = 0.1 * random.normal(size=(100, 8, 4)), random.normal(size=(8, 4))
    reading = jax.grad(lambda x: jnp.sum(probe * alx.project(x, lambda w: w.T @ w - jnp.eye(4))[0]))
    for x, gradient in zip(xs, jax.jit(jax.vmap(reading))(xs), strict=True):
        exact = differences(lambda x: np.sum(probe * polar_factor(x.reshape(8, 4))), x.ravel())
        assert np.linalg.norm(gradient.ravel() - exact) < 1e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize("columns", [pytest.param(64, marks=slow), 65])
@pytest.mark.parametrize("copies", [1, pytest.param(80, marks=slow)], ids=["dense", "matrix-free"])
def test_more_rows_than_columns(columns, copies):
    @jax.jit
    def solve(x, normals):
        return alx.project(x, inequality=lambda p: jnp.tile(normals @ p - 1, copies))

    for seed in range(12):
        random = np.random.default_rng(seed)
        x, normals = random.normal(size=columns), random.normal(size=(200, columns))
        point, outcome = solve(x, normals)
        close(point, in_polytope(x, normals, np.ones(200)), 1e-4)
        assert outcome.converged


def test_a_cone_written_with_a_norm():
    solve = with_jacobian(inequality=lambda p: jnp.linalg.norm(p[:2]) - p[2] / 2)
    for x, expected, derivative in [
        ([0, 0, 2], [0, 0, 2], np.eye(3)),
        ([1, 0, -1], [0, 0, 0], np.zeros((3, 3))),
        ([0, 0, -1], [0, 0, 0], np.zeros((3, 3))),
        ([3, 2, -1], [0.26718, 0.17812, 0.64222], None),
    ]:
        point, jacobian, converged = solve(x)
        close(point, expected, 5e-5)
        close(jacobian, jacobian.T if derivative is None else derivative, 1e-4)
        assert converged


@slow
def test_a_squared_cone_is_right_or_not_converged():
    """At its apex the constraint has no gradient, so any point there looks stationary."""
    solve = jax.jit(lambda x: alx.project(x, inequality=lambda p: (p[:2] @ p[:2] - p[2] ** 2 / 4, -p[2])))
    for x in [[3, 2, -1], *np.random.default_rng(0).normal(size=(100, 3))]:
        point, outcome = solve(np.float32(x))
        assert not outcome.converged or np.allclose(point, in_cone(np.float64(x), 0.5), atol=1e-4)
        assert outcome.converged or x[2] < 0


@slow
@pytest.mark.parametrize(
    "slack",
    [lambda p: jnp.linalg.norm(p[:2], 3) - 1, lambda p: p[0] ** 0.5 - 1, lambda p: jnp.arccos(1 - p[0]) - 1],
    ids=["3-norm", "power", "arccos"],
)
def test_a_slack_row_with_no_gradient_has_no_effect(slack):
    point, jacobian, converged = with_jacobian(inequality=lambda p: (slack(p), p[2] - 1))([0, 0, 2])
    close((point, jacobian), (np.array([0, 0, 1]), np.diag([1, 1, 0])))
    assert converged


@slow
def test_a_norm_ball_from_very_far():
    solve = with_jacobian(inequality=lambda p: jnp.linalg.norm(p) - 1)
    for length in 1e4, 1e6, 1e8:
        point, _, converged = solve([0.6 * length, 0.8 * length])
        close(point, [0.6, 0.8], 1e-5)
        assert converged


@slow
@pytest.mark.parametrize("size", [5, 70], ids=["dense", "matrix-free"])
def test_dependent_equalities_and_bounds_that_repeat_them(size):
    """Doubly stochastic matrices with a zero diagonal, against Dykstra's alternating projections."""

    def equality(p):
        return p.sum(0) - 1, p.sum(1) - 1, jnp.diag(p)

    solve = jax.jit(lambda x: alx.project(x, equality, inequality=jnp.negative))
    for x in np.random.default_rng(0).normal(size=(6, size, size)) * np.geomspace(0.01, 1, 6)[:, None, None]:
        exact, clipped = x, 0
        for _ in range(3000):
            exact = exact - exact.mean(0) - exact.mean(1, keepdims=True) + exact.mean() + 1 / size + clipped
            exact, clipped = (kept := exact.clip(0) * (1 - np.eye(size))), exact - kept
        point, outcome = solve(x)
        close(point, exact, 1e-4)
        assert outcome.converged


@slow
def test_other_kinks_are_right_or_not_converged():
    xs = 2 * np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    points, outcomes = jax.jit(jax.vmap(lambda x: alx.project(x, inequality=lambda p: abs(p).sum() - 1)))(xs)
    exact = jax.vmap(optax.projections.projection_l1_ball)(xs)
    assert (~outcomes.converged | (abs(points - exact).max(1) < 1e-5)).all()


@pytest.mark.slow
def test_it_converges_on_six_intersecting_ellipsoids_from_near_and_far():
    random = np.random.default_rng(0)
    x = random.normal(size=(100, 8)) * np.geomspace(0.01, 100, 100)[:, None]
    weights, centres = 10 ** random.uniform(-1, 1, (100, 6, 8)), 0.05 * random.normal(size=(100, 6, 8))

    @jax.jit
    def converges(x, weights, centres):
        return alx.project(x, inequality=lambda p: (weights * (p[None] - centres) ** 2).sum(1) - 1)[1].converged

    assert all(map(converges, x, weights, centres))
