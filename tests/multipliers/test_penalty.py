import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests.helpers import close, slope


@pytest.mark.parametrize(("g", "value", "gradient"), [(0.1, 0, 0), (0.2, 0, 0), (0.6, 0.44, 1.2)])
def test_classic_penalty_and_slope(g, value, gradient):
    state = alx.init(0.2, multiplier_init=1.0)
    close(alx.penalty(state, g)[0], value)
    close(slope(state, g), gradient)


def test_narrow_values_are_upcast_first():
    close(alx.penalty(alx.init(0.999), jnp.bfloat16(1))[1], 0.001)
    assert alx.penalty(alx.init(0.0), jnp.float16(300))[0] == 22_500


def test_gradients_never_reach_the_state():
    gradient = jax.grad(lambda state: alx.penalty(state, 1.0)[0], allow_int=True)(alx.init(0.2, multiplier_init=1.0))
    floats = [leaf for leaf in jax.tree.leaves(gradient) if leaf.dtype != jax.dtypes.float0]
    assert floats and not np.any(floats)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_apply_if_finite_sees_a_bad_value(bad):
    tx = optax.apply_if_finite(optax.sgd(1.0), 5)
    gradient = jax.grad(lambda x: alx.penalty(alx.init(0.0), x + bad)[0])(1.0)
    assert tx.update(gradient, tx.init(1.0))[1].total_notfinite == 1


@pytest.mark.parametrize("function", [alx.penalty, alx.observe])
@pytest.mark.parametrize(
    ("shape", "value", "message"),
    [
        ((), [1, -1], r"\(2,\).*\(\)"),
        ((2,), np.ones((2, 1)), r"\(2, 1\).*\(2,\)"),
        ((2,), 1.0, r"\(\).*\(2,\)"),
    ],
)
def test_a_wrong_shape_is_named(function, shape, value, message):
    with pytest.raises(ValueError, match=message):
        function(alx.init(np.zeros(shape)), value)


def test_a_wrong_tree_is_named():
    duals = {"a": alx.at_most(0), "b": alx.at_most(0)}
    with pytest.raises(ValueError, match="one entry per constraint"):
        alx.penalty(duals, {"a": 1.0})
    with pytest.raises(ValueError, match=r"constraint_value\[b\] has shape"):
        alx.penalty(duals, {"a": 1.0, "b": [1.0]})
    with pytest.raises(TypeError, match=r"observe returns \(state, updated\)"):
        alx.penalty(alx.observe(duals), 1.0)
    with pytest.raises(NameError, match="leave axis_name out"):
        alx.penalty(duals, {"a": 1.0, "b": 1.0}, axis_name="batch")


@pytest.mark.slow
def test_a_tree_gives_what_its_states_give_one_by_one():
    rules = [alx.methods.auto(), alx.methods.phr(1.0), alx.methods.phr(2.0), alx.methods.rectified()]
    duals = {f"c{i}": alx.at_most(0.1 * i, method=rules[i % 4], multiplier_init=i) for i in range(8)}
    values = dict(zip(duals, np.linspace(1, 0, 8), strict=True))
    total, violations = alx.penalty(duals, values)
    close(total, sum(alx.penalty(duals[name], values[name])[0] for name in duals))
    after, updated = alx.observe(duals, violations | {"c1": None})
    for name in set(duals) - {"c1"}:
        close((after[name], updated[name]), alx.observe(duals[name], violations[name]))
    close((after["c1"], updated["c1"]), (duals["c1"], False), 0)


def test_strict_dtype_promotion():
    with jax.numpy_dtype_promotion("strict"):
        state = alx.at_most(0.0, multiplier_init=2.0)
        term, violation = alx.penalty(state, jnp.bfloat16(1))
        assert term == 2
        assert alx.observe(state, violation, loss=jnp.bfloat16(1))[1]


def test_a_comparison_is_refused():
    with pytest.raises(TypeError, match="not a comparison"):
        alx.penalty(alx.at_most(1.0), jnp.ones(()) <= 1)
