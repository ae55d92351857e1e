import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from alx import Measurement
from tests.helpers import MODES, close, feed, feed_many, minimize, on_replicas, optimised

ASCENT = alx.methods.lagrangian(optax.sgd(0.5))


def step(state, measured, axis_name=None, **options):
    violation = alx.penalty(state, measured, axis_name=axis_name)[1]
    return alx.observe(state, violation, axis_name=axis_name, **options)[0]


def test_the_value_drives_the_multiplier_and_the_surrogate_the_gradient():
    state = alx.at_most(0.0, method=ASCENT, multiplier_init=2.0)
    term, gradient = jax.value_and_grad(lambda x: alx.penalty(state, Measurement(x, 3 * x + 7))[0])(1.0)
    close((term, gradient), (2, 6))
    close(step(state, Measurement(1.0, 10.0)).multiplier, 2.5)


def test_an_absent_element_is_not_looked_at():
    state = step(alx.at_most(0.0, shape=2, multiplier_init=1.0), [0.3, 0.3])
    measured = Measurement(jnp.array([0.5, np.nan]), weight=[1, 0])
    gradient = jax.grad(lambda value: alx.penalty(state, measured.replace(value=value))[0])(measured.value)
    other = jax.grad(lambda value: alx.penalty(state, measured.replace(value=value))[0])(jnp.array([0.5, 9.0]))
    assert gradient[0] >= state.multiplier[0] and gradient.tolist() == [other[0], 0]
    after = step(state, measured)
    rows = [jax.tree.map(lambda x: x[1], (s.multiplier, s.memory, s.window, s.history)) for s in (after, state)]
    chex.assert_trees_all_equal(*rows)
    assert after.skipped == 0 and after.multiplier[0] > state.multiplier[0]


def test_a_window_pools_by_weight():
    batches = [Measurement(1.0, weight=1), Measurement(1 / 9, weight=9)]
    close(feed(alx.init(0.0, penalty_coefficient=1.0), batches, update_examples=2).multiplier, 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("method", [alx.methods.lagrangian(), alx.methods.auto()])
def test_windows_of_one_batch_still_hold_the_pooled_mean(method):
    def problem(x, heavy):  # Pooled, the value is 0.2·x; the mean of the batches is 0.556·x.
        return 0.5 * (x - 2) ** 2, Measurement(x * jnp.where(heavy, 1 / 9, 1), weight=jnp.where(heavy, 9, 1))

    duals = alx.at_most(0.2, method=method)
    path, duals = minimize(problem, 0.0, duals, optax.sgd(0.02), 0, inputs=np.arange(30_000) % 2 == 1)
    close(path[-1000:].mean(), 1, 0.005)
    close(duals.multiplier, 5, 0.05)


def test_rows_move_only_when_seen():
    state = alx.at_most(0.0, shape=3, method=ASCENT, multiplier_init=1.0)
    state = step(step(state, Measurement([0.4], index=[0])), Measurement(0.2, index=1))
    close(state.multiplier, [1.2, 1.1, 1])


def test_unseen_rows_keep_their_momentum():
    method = alx.methods.lagrangian(optax.adam(0.1))
    rows, alone = alx.equal_to(0.0, shape=2, method=method), alx.equal_to(0.0, method=method)
    for row, value in [(0, 1.0), (1, 5.0), (1, 5.0), (0, -0.2), (1, 5.0), (0, 0.3)]:
        rows = step(rows, Measurement([value], index=[row]))
        alone = step(alone, value) if row == 0 else alone
    close(rows.multiplier[0], alone.multiplier)


def test_a_repeated_row_gets_one_step_on_its_mean():
    state = alx.at_most([0.0, 1.0], method=ASCENT, multiplier_init=1.0)
    measured = Measurement([1.2, 1.4, np.nan, 1.6], index=[1, 1, 1, 1])
    after = step(state, measured)
    close((after.multiplier, after.skipped), (np.array([1, 1.2]), 1))
    close(alx.penalty(state, Measurement([1.2, 1.4, 1.6], index=[1, 1, 1]))[0], 0.4)


@pytest.mark.parametrize("index", [3, -1, 2**32])
def test_a_concrete_index_out_of_range_is_refused(index):
    with pytest.raises(ValueError, match=f"from 0 to 2, but got {index}"):
        alx.penalty(alx.at_most(0, shape=3), Measurement([1.0], index=np.array([index])))


def test_a_traced_index_out_of_range_is_skipped_and_counted():
    state = alx.at_most(0.0, shape=3, method=ASCENT, multiplier_init=1.0)
    measured = Measurement(jnp.ones(4), index=jnp.array([3, -1, 1, -3]))
    after = jax.jit(step)(state, measured)
    close((after.multiplier, after.skipped), (np.array([1, 1.5, 1]), 3))
    assert jax.jit(alx.penalty)(state, measured)[0] == 1


def test_padding_may_hold_any_index():
    after = step(alx.at_most(0.0, shape=2, method=ASCENT), Measurement([1, 9], weight=[True, False], index=[0, -1]))
    close((after.multiplier, after.skipped), (np.array([0.5, 0]), 0))


def test_narrow_indices_and_rows_with_several_elements():
    state = alx.between(0.0, 1.0, shape=(300, 2), method=ASCENT)
    after = jax.jit(step)(state, Measurement(jnp.array([[2.0, -1.0]]), weight=jnp.ones(1), index=jnp.uint8([255])))
    close(after.multiplier[255], [0.5, -0.5])
    assert np.count_nonzero(after.multiplier) == 2


def test_a_window_closes_on_rows_from_earlier_batches():
    batches = Measurement(jnp.array([[0.4], [0.2], [0.8]]), index=jnp.array([[0], [4999], [0]]))
    _, (multipliers, _) = feed_many(alx.init(np.zeros(5000)), batches, update_examples=3)
    close(multipliers[:, [0, 4999, 1]], [[0, 0, 0], [0, 0, 0], [0.3, 0.1, 0]])


@pytest.mark.parametrize("weight", [None, np.ones(8)])
def test_a_donated_indexed_step_needs_no_copy_of_the_state(weight):
    def train(state, x, index):
        gradient, violation = jax.grad(
            lambda x: alx.penalty(state, Measurement(jnp.tanh(x), weight=weight, index=index)), has_aux=True
        )(x)
        return alx.observe(state, violation)[0], gradient

    state = jax.eval_shape(lambda: alx.at_most(0.0, shape=10**7, method=alx.methods.phr()))
    compiled = optimised(jax.jit(train, donate_argnums=0).lower(state, jnp.ones(8), jnp.arange(8)))
    assert compiled.memory_analysis().temp_size_in_bytes < 10**7


@pytest.mark.parametrize(
    ("measured", "error", "message"),
    [
        (Measurement([1, 1], weight=[1, -1]), ValueError, "weight.*at least 0"),
        (Measurement([1, 1], weight=[1, 1, 1]), ValueError, r"weight.*\(3,\)"),
        (Measurement([1, 1], surrogate=1.0), ValueError, r"surrogate.*\(\)"),
        (Measurement([1], index=[0.0]), TypeError, "integer row numbers"),
        (Measurement([1, 1], index=[True, False]), TypeError, "mask as the weight"),
        (Measurement([1, 1], index=[0]), ValueError, r"\(2,\).*\(1,\)"),
    ],
)
def test_refusals(measured, error, message):
    with pytest.raises(error, match=message):
        alx.penalty(alx.at_most(0, shape=2), measured)


def test_a_traced_bad_weight_is_a_bad_value():
    state, measured = alx.at_most(0.0, shape=2), Measurement(jnp.ones(2), weight=jnp.array([-1, np.nan]))
    assert np.isnan(jax.jit(alx.penalty)(state, measured)[0])
    after = jax.jit(step)(state, measured)
    assert after.skipped == 2
    chex.assert_tree_all_finite(after)


@pytest.mark.parametrize("mode", MODES)
def test_uneven_shards_pool_by_weight(mode):
    def replica(state, shard):
        measured = Measurement(shard[0, 0], weight=shard[0, 1])
        return alx.penalty(state, measured, axis_name="batch")[1].value, step(state, measured, "batch").multiplier

    shards = np.array([[0.4, 3], [-0.4, 1], [np.nan, 0], [7, 0]])
    close(on_replicas(mode, replica, alx.at_most(0.0, method=ASCENT), shards), (0.2, 0.1))
