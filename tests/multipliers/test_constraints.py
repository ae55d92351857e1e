import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests.helpers import close, feed

ASCENT = alx.methods.lagrangian(optax.sgd(0.5))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: alx.init(0.0, penalty_coefficient=0), "penalty_coefficient must be above 0, but got 0"),
        (lambda: alx.init(0.0, penalty_coefficient=np.inf), "penalty_coefficient must be finite"),
        (lambda: alx.init(0.0, multiplier_init=-1), "multiplier_init must be at least 0.*-1"),
        (lambda: alx.init(np.nan), "tolerance must be finite"),
        (lambda: alx.at_most(1e300), "bound must be finite in float32"),
        (lambda: alx.between(1, 0), "low must be at most high"),
        (lambda: alx.between([0, 0], [1, 1, 1]), "low and high must broadcast"),
        (lambda: alx.at_most([1, 2], shape=3), r"bound has shape \(2,\).*\(3,\)"),
        (lambda: alx.at_most(1, shape=0), "shape must be a positive int"),
        (lambda: alx.at_most(1, shape=2.5), "shape must be a positive int"),
        (lambda: alx.equal_to(0, method=alx.methods.rectified()), "cannot hold an equality"),
        (lambda: alx.methods.pid(smoothing=1), "smoothing must be below 1"),
        (lambda: alx.methods.auto(max_multiplier=0), "max_multiplier must be above 0"),
        (lambda: alx.methods.phr(optax.constant_schedule(1.0), growth=2), "Give one"),
    ],
)
def test_invalid_settings_are_refused_inside_jit_too(make, message):
    with pytest.raises(ValueError, match=message):
        make()
    with pytest.raises(ValueError, match=message):
        jax.jit(make)()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: alx.at_most("1"), "bound must be a real number"),
        (lambda: alx.at_most(None), "bound must be a real number"),
        (lambda: alx.at_most(1, method=alx.methods.phr), r"such as alx.methods.phr\(\)"),
        (lambda: alx.methods.lagrangian(0.1), "Optax transformation"),
    ],
)
def test_settings_of_the_wrong_type_are_refused(make, message):
    with pytest.raises(TypeError, match=message):
        make()


@pytest.mark.parametrize("settings", [(np.inf, 0.0, 0.5), (0.0, -1.0, 0.5), (0.0, 0.0, 0.0), (0.0, 0.0, -1.0)])
def test_a_traced_invalid_setting_makes_the_penalty_nan(settings):
    assert np.isnan(alx.penalty(jax.jit(alx.init)(*settings), -5.0)[0])


def test_vmap_sweeps_settings():
    states = jax.vmap(alx.init)(jnp.array([0.0, 0.2, 1.0]), jnp.zeros(3), jnp.array([1.0, 0.5, 0.5]))
    close(jax.vmap(alx.penalty, (0, None))(states, 0.6)[0], [0.18, 0.04, 0])


@pytest.mark.parametrize("bound", [1, True, np.int8(1), np.float64(1), np.ones(()), jnp.bfloat16(1)])
def test_any_number_gives_the_same_state(bound):
    state, clean = alx.at_most(bound), alx.at_most(1.0)
    assert list(map(jax.typeof, jax.tree.leaves(state))) == list(map(jax.typeof, jax.tree.leaves(clean)))
    close(state, clean, 0)


def test_signs_of_violations_and_multipliers():
    duals = [make(1.0, method=ASCENT) for make in (alx.at_most, alx.at_least, alx.equal_to)]
    duals.append(alx.between(1.0, 2.0, method=ASCENT))
    _, violations = alx.penalty(duals, [0.0] * 4)
    close(np.hstack(violations), [-1, 1, -1, 1, -2])
    duals, updated = alx.observe(duals, violations)
    close(np.array([dual.multiplier for dual in duals]), [0, 0.5, -0.5, -0.5])
    assert updated == [True] * 4


def test_between_is_two_inequalities():
    method = alx.methods.rectified(update_examples=1)
    both = alx.between(0, 0.1, method=method)
    pair = alx.at_least(0, method=method), alx.at_most(0.1, method=method)
    for g in np.random.default_rng(0).normal(size=20):
        (term, violation), (expected, violations) = alx.penalty(both, g), alx.penalty(pair, (g, g))
        both, pair = feed(both, [violation]), feed(pair, [violations])
        close(term, expected)
        close(both.multiplier, pair[1].multiplier - pair[0].multiplier)


def test_a_fresh_state_can_be_donated_and_spares_the_users_arrays():
    bound, method = jnp.ones(2), alx.methods.pid()
    duals = [alx.at_most(bound, multiplier_init=bound, method=method), alx.between(0, bound, method=method)]
    jax.jit(alx.observe, donate_argnums=0)(duals, [jnp.ones(2), jnp.ones((2, 2))])
    close(bound, [1, 1])


def test_a_bound_can_be_moved():
    duals = [alx.at_most(1.0, shape=2).replace(bound=3), alx.between(0, 1, shape=2).replace(bound=(2, 3))]
    _, violations = alx.penalty(duals, [[4, 5], [4, 5]])
    close(violations, [np.array([1, 2]), np.array([[-2, 1], [-3, 2]])])
    assert [dual.bound.shape for dual in feed(duals, [violations])] == [(2,), (2, 2)]
