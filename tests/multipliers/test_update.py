import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import alx
from tests.helpers import MODES, close, feed, feed_many, on_replicas


class PlainController:
    """The classic controller, as its specification words it."""

    def __init__(self, multiplier, rho, relax):
        self.multiplier, self.rho, self.relax = multiplier, rho, relax
        self.window, self.examples, self.skipped = [], 0, 0

    def observe(self, violation, num_examples, update_examples, world_size, force):
        if violation is not None and np.isfinite(violation):
            self.window.append(violation if self.relax else max(violation, 0))
            self.examples += num_examples
        elif violation is not None:
            self.skipped += 1
        if not self.window or not (force or 0 < update_examples <= self.examples * world_size):
            return False
        self.multiplier = max(self.multiplier + self.rho * np.mean(self.window), 0)
        self.window, self.examples = [], 0
        return True


@pytest.mark.parametrize("observe", [alx.observe, jax.jit(alx.observe)], ids=["eager", "all traced"])
@pytest.mark.parametrize("seed", range(6))
def test_random_histories_match_a_plain_model(observe, seed):
    random = np.random.default_rng(seed)
    settings = random.uniform(0, 1), random.uniform(0.1, 2), bool(seed % 2)
    state, model = alx.init(0.0, *settings), PlainController(*settings)
    for _ in range(60):
        violation = random.choice([random.normal(), None, np.nan, -np.inf], p=[0.8, 0.1, 0.05, 0.05])
        options = {
            "num_examples": int(random.integers(1, 9)),
            "update_examples": int(random.choice([-1, 0, 7, 20, 45])),
            "world_size": int(random.integers(1, 4)),
            "force": random.random() < 0.1,
        }
        state, updated = observe(state, violation, **options)
        assert updated == model.observe(violation, **options)
        close(state.multiplier, model.multiplier, 1e-5)
    assert state.skipped == model.skipped


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_number_is_skipped_with_its_examples(bad):
    state = feed(alx.init(0.0), [0.4, bad, 0.2], update_examples=3)
    assert state.multiplier == 0
    state, updated = alx.observe(state, force=True)
    assert updated and state.skipped == 1
    close(state.multiplier, 0.15)


def test_one_bad_element_spares_the_others():
    state = feed(alx.init([0.0, 0.0]), [[0.4, np.nan], [0.2, 0.6]], update_examples=2)
    close(state.multiplier, [0.15, 0.3])


def test_overflow_never_reaches_the_state():
    states = [alx.init(0.0, penalty_coefficient=10), alx.at_most(0.0)]
    classic, default = (feed(state, [3e38, -3e38, 3e38, 1.0], force=True) for state in states)
    chex.assert_tree_all_finite((classic, default))
    assert classic.skipped > 0  # The default method clips outliers, so it need skip nothing.


def test_flushing_an_empty_window_changes_nothing():
    state = alx.init(0.0, multiplier_init=1.0)
    after, updated = alx.observe(state, None, num_examples=-5, force=True)
    assert not updated
    chex.assert_trees_all_equal(after, state)


def test_resumes_mid_window():
    state = feed(alx.init(0.0), [0.4, 0.2], update_examples=4)
    restored = serialization.from_bytes(alx.init(9.0, penalty_coefficient=9.0), serialization.to_bytes(state))
    ends = [feed(s, [0.6, 0.0], update_examples=4) for s in (state, restored)]
    chex.assert_trees_all_equal(*ends)
    close(ends[1].multiplier, 0.15)


def test_bfloat16_violations_leave_the_state_wide():
    start = alx.init(0.0, multiplier_init=1.0)
    state, _ = feed_many(start, jnp.full(1000, 0.005, jnp.bfloat16), force=True)
    close(state.multiplier, 3.502, 2e-4)
    assert {leaf.dtype for leaf in jax.tree.leaves(state)} == {np.dtype("float32"), np.dtype("int32")}


@pytest.mark.slow
def test_a_window_of_ten_million_has_the_right_mean():
    state = jax.lax.fori_loop(0, 10**7, lambda _, state: alx.observe(state, 0.1)[0], alx.init(0.0, 0.0, 1.0))
    close(alx.observe(state, force=True)[0].multiplier, 0.1, 1e-7)


@pytest.mark.parametrize(("tokens", "cadence"), [(4 * 10**6, 10**10), (2**24 + 1, (2**24 + 1) * 2500)])
def test_large_counts_are_exact(tokens, cadence):
    def step(state, tokens):
        return alx.observe(state, 0.1, num_examples=tokens, update_examples=cadence)

    _, updated = jax.lax.scan(step, alx.init(0.0), jnp.full(7500, tokens))
    assert np.flatnonzero(updated).tolist() == [2499, 4999, 7499]


def test_a_jitted_step_is_traced_once():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(duals):
        return alx.observe(duals, alx.penalty(duals, [1.0, 1.0])[1], force=True)[0]

    close(step(step(step([alx.init(0), alx.between(0, 2)])))[0].multiplier, 1.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_examples": 0}, "num_examples must be above 0"),
        ({"num_examples": np.nan}, "num_examples must be finite"),
        ({"update_examples": 4, "world_size": 0}, "world_size must be above 0"),
        ({"loss": [1.0, 2.0]}, "loss must be a single number"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        alx.observe(alx.init(0.0), 0.1, **options)


def test_world_size_is_not_looked_at_without_a_cadence():
    assert alx.observe(alx.init(0.0), 0.1, world_size=0, force=True)[1]


@pytest.mark.parametrize("options", [{"num_examples": 0}, {"num_examples": np.inf}, {"world_size": 0}])
def test_a_traced_refusal_is_a_skip(options):
    state, updated = jax.jit(alx.observe)(alx.init(0.0), 0.1, update_examples=1, **options)
    assert not updated and state.skipped == 1
    chex.assert_tree_all_finite(state)


@pytest.mark.parametrize("mode", MODES)
def test_replicas_average_before_rectifying_and_sum_examples(mode):
    def step(duals, v):
        return alx.observe(duals, [v[0], v[0]], num_examples=3, update_examples=6, axis_name="batch")[0]

    duals = on_replicas(mode, step, [alx.init(0.0), alx.init(0.0, relax=False)], np.array([0.4, -0.2]), 2)
    close([dual.multiplier for dual in duals], [0.05, 0.05])


def test_world_size_is_refused_with_an_axis():
    with pytest.raises(ValueError, match="world_size must be 1 with axis_name"):
        on_replicas(
            "vmap",
            lambda s, v: alx.observe(s, v[0], world_size=4, axis_name="batch"),
            alx.init(0),
            np.ones(4),
        )


def test_replicas_are_independent_without_an_axis():
    states, _ = jax.vmap(lambda v: feed_many(alx.init(0.0), v, force=True), axis_name="batch")(
        jnp.array([[0.4], [-0.2]])
    )
    close(states.multiplier, [0.2, 0])


def test_an_observation_with_no_loss_leaves_the_windows_mean_loss_alone():
    class Recorder(alx.methods.Method):
        def update(self, multiplier, memory, feedback):
            return feedback.loss, memory

    dual, _ = alx.observe(alx.at_most(0.0, method=Recorder(update_examples=2)), 1.0, loss=10.0)
    assert alx.observe(dual, 1.0)[0].multiplier == 10


def test_a_schedule_moves_on_while_a_group_is_absent():
    present = np.random.default_rng(0).uniform(size=3000) < 0.3
    dual = alx.at_most(optax.linear_schedule(4.0, 1.0, 2000), method=alx.methods.pid())
    dual, (_, updated) = feed_many(dual, alx.Measurement(np.zeros(3000), weight=present))
    close(dual.bound, 1)
    assert updated.tolist() == present.tolist()


@pytest.mark.slow
def test_a_wide_vmap_and_a_long_list_of_states_compile():
    dual, violations = alx.at_most(1.0, shape=32), np.random.default_rng(0).normal(size=(128, 32))
    expected = alx.observe(dual, violations[5], loss=1.0)[0]
    wide = jax.jit(jax.vmap(lambda v: alx.observe(dual, v, loss=1.0)[0]))(violations)
    close(jax.tree.map(lambda leaf: leaf[5], wide), expected, 1e-5)
    close(jax.jit(alx.observe)([dual] * 64, list(violations[:64]), loss=1.0)[0][5], expected, 1e-5)
