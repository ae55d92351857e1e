import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import alx
from alx.methods import auto, lagrangian, phr, pid
from tests.helpers import close, feed, feed_many, minimize, p1


def test_it_prints_a_few_readable_lines():
    dual = feed(alx.at_most(2.0, method=pid(1.0, 0.5)), [1.0, np.nan])
    assert str(dual).splitlines() == [
        "DualState: at_most",
        "  bound       2",
        "  multiplier  1.5",
        "  method      pid(kp=1, ki=0.5, kd=0, smoothing=0)",
        "  counts      1 observations, 1 updates, 1 skipped",
    ]
    assert len(str(alx.between(0, np.arange(1, 1000)))) < 200
    assert "at_least" in str(jax.eval_shape(lambda: alx.at_least(1.0)))


def test_a_row_takes_a_hundred_bytes_at_most():
    small, large = (jax.eval_shape(lambda n=n: alx.at_most(0.0, shape=n)) for n in (1000, 2000))
    size = lambda state: sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))  # noqa: E731
    assert size(large) - size(small) <= 100 * 1000


@pytest.mark.slow
@pytest.mark.parametrize("method", [auto(), pid(), phr(), lagrangian()], ids=["auto", "pid", "phr", "lagrangian"])
@pytest.mark.parametrize("make", [alx.at_most, lambda b, **options: alx.between(-b, b, **options)])
def test_an_edited_multiplier_stays(make, method):
    def settled(price):
        problem = lambda x, _: ((x - 1 - price) ** 2 / 2, x)  # noqa: E731
        return minimize(problem, 0.0, make(1.0, method=method), optax.sgd(0.05), 4000)[1]

    states = jax.vmap(settled)(jnp.array([5.0, -0.5]))
    for i, (before, after) in enumerate([(5, 0), (0, 5)]):
        dual = jax.tree.map(lambda leaf, i=i: leaf[i], states)
        close(dual.multiplier, before, 1e-2)
        dual = dual.replace(multiplier=after)
        close(dual.multiplier, after)
        # One more reading on the bound gives no reason to move it.
        close(alx.observe(dual, alx.penalty(dual, 1.0)[1])[0].multiplier, after, 0.25)


def test_an_edit_spares_the_other_rows_and_the_penalty_coefficient():
    dual = feed(alx.at_most(0.0, shape=2, method=pid(1.0, 0.5)), [[1.0, 1.0]])
    close(feed(dual.replace(multiplier=[1.5, 7]), [[0.0, 0.0]]).multiplier, [0.5, 7])
    grown = feed(alx.at_most(0.0, method=phr(1.0, growth=2)), [1.0, 1.0])
    assert grown.replace(multiplier=3).penalty_coefficient == 2


def test_another_method_goes_on_from_the_multiplier():
    dual = alx.at_most(0.0, multiplier_init=2).replace(method=pid(0.0, 0.5))
    close(feed(dual, [1.0]).multiplier, 2.5)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: alx.between(-0.1, 0.1).replace(bound=0.05), r"pair, as in replace\(bound=\(low, high\)\)"),
        (lambda: alx.between(0, 1, shape=2).replace(bound=[[0, 1], [2, 3]]), "must be a pair"),
        (lambda: alx.between(-0.1, 0.1).replace(bound=(1, 0)), "low must be at most high"),
        (lambda: alx.at_most(1).replace(bound=[1, 2]), "does not broadcast"),
        (lambda: alx.at_most(1).replace(bound=np.nan), "bound must be finite"),
        (lambda: alx.at_most(1).replace(multiplier=-1), "at least 0 for an inequality"),
        (lambda: alx.at_most(1, shape=2, names=["a"]), r"names has shape \(1,\)"),
    ],
)
def test_an_edit_that_makes_no_sense_is_refused(edit, message):
    with pytest.raises(ValueError, match=message):
        edit()


@pytest.mark.slow
def test_a_bound_follows_its_schedule_of_updates():
    schedule = optax.linear_schedule(4.0, 2.0, 2)
    duals, seen = [alx.at_most(schedule, shape=3), alx.between(-1, schedule)], []
    for _ in range(7):
        _, violations = alx.penalty(duals, [alx.Measurement([5.0], index=[len(seen) % 3]), 5.0])
        seen.append([violations[0].value[0], violations[1][1]])
        duals, _ = alx.observe(duals, violations, update_examples=2)
    close(np.transpose(seen), np.tile([1, 1, 2, 2, 3, 3, 3], (2, 1)))
    close(feed(duals[0].replace(bound=9), [np.ones(3)]).bound, [9, 9, 9])


@functools.cache
def under_a_ramp():
    return minimize(
        p1, 0.0, alx.at_most(optax.linear_schedule(3.0, 1.0, 500)), optax.sgd(0.05), 1500, path="gradients"
    )[0]


def test_a_scheduled_bound_is_met_at_its_end():
    close((under_a_ramp()[200], under_a_ramp()[-1]), (2, 1), 0.02)


def test_a_scheduled_bound_is_followed_closely_on_the_way():
    assert abs(under_a_ramp()[300:500] - np.linspace(1.8, 1, 200)).max() < 0.1


def aged(state, count):
    """The state as it would be after `count` of everything."""
    saved = serialization.to_state_dict(state)
    is_count = lambda path: path[-1].key in ("observations", "updates", "updated_at", "steps", "skipped")  # noqa: E731
    return serialization.from_state_dict(state, jax.tree.map_with_path(lambda p, x: count if is_count(p) else x, saved))


def test_counts_are_exact_and_do_not_wrap():
    method = phr(lambda updates: jnp.where(updates < 2**24 + 3, 1.0, 2.0))
    dual, _ = feed_many(aged(alx.at_most(0.0, method=method), 2**24), jnp.array([1.0, np.nan] * 3))
    assert dual.window.updates == dual.skipped == alx.metrics(dual)["constraint/updates"] == 2**24 + 3
    assert dual.penalty_coefficient == 2
    assert feed(aged(alx.at_most(0.0), 2**31 - 1), [np.nan]).skipped == 2**31 - 1


@pytest.mark.slow
@pytest.mark.parametrize("make", [alx.at_most, alx.init, lambda b: alx.between(0, b, shape=2)])
def test_healthy_eager_calls_make_no_nan(make):
    with jax.debug_nans():
        dual = make(1.0)
        step = alx.value_and_grad(lambda x: ((x - 2) ** 2, jnp.full(dual.shape, x)))
        _, _, dual = step(1.5, dual.replace(multiplier=1))
        assert alx.metrics(alx.observe(dual)[0])["constraint/value"] == 1.5


def test_a_traced_integer_count_of_examples():
    observe = jax.jit(alx.observe)
    dual, updated = observe(alx.init(0.0), 1.0, num_examples=jnp.int32(3), update_examples=jnp.int32(4))
    assert not updated and observe(dual, 1.0, num_examples=jnp.uint8(1), update_examples=4.0)[1]


def test_it_is_an_ordinary_pytree_of_named_arrays_with_integer_counts():
    dual = feed(alx.at_most(2.0, method=pid(1.0, 0.5)), [1.0])
    leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(dual)}
    assert leaves[".side_multiplier"] == 1.5 and leaves[".memory.integral"] == 0.5
    assert leaves[".clock.steps"].dtype == jnp.int32
