import functools
import gc
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import alx
from tests.checkpoints import runs
from tests.helpers import close, feed_many, mesh, x64
from tests.integration import job

SAVED = Path(__file__).parent / "saved"


def save_and_restore(path, state, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "state", like)


@pytest.mark.slow
def test_orbax_resumes_mid_window_bit_for_bit_and_from_four_devices_on_one(tmp_path):
    step = jax.jit(job.step)
    batches = [jax.tree.map(lambda x, i=i: x[i], job.batches()) for i in range(job.STEPS)]
    unbroken = functools.reduce(step, batches, job.start())
    stopped = functools.reduce(step, batches[:10], job.start())  # Windows are four steps long.
    resumed = functools.reduce(step, batches[10:], save_and_restore(tmp_path / "one", stopped, job.start()))
    chex.assert_trees_all_equal(resumed, unbroken)

    specs = {"mesh": mesh(), "in_specs": (jax.P(), jax.P(None, "batch")), "out_specs": jax.P()}
    on_four = jax.jit(jax.shard_map(functools.partial(job.run, axis_name="batch"), **specs))
    stopped = on_four(job.start(), jax.tree.map(lambda x: x[:10], job.batches()))
    restored = save_and_restore(tmp_path / "four", stopped, job.start())
    assert {len(leaf.devices()) for leaf in jax.tree.leaves(restored)} == {1}
    close(job.outcome(functools.reduce(step, batches[10:], restored)), job.outcome(unbroken), 1e-4)


@functools.cache
def every_kind():
    """Fresh states of every kind, and a step for them. Saved files depend on this: add kinds in a new file."""
    methods = alx.methods
    duals = {
        "classic": alx.init(0.5, relax=False),
        "auto": alx.between(0, 0.5, shape=2),
        "phr": alx.equal_to(0.5, method=methods.phr(growth=2, max_multiplier=9)),
        "lagrangian": alx.at_least(2, method=methods.lagrangian(optax.adam(0.1))),
        "pid": alx.at_most(0.5, shape=3, method=methods.pid(smoothing=0.5)),
    }
    inner = alx.projected(optax.sgd(0.1, momentum=0.5), lambda x: x @ x - 2)
    tx = optax.chain(alx.project_gradient(lambda x: x.sum()), alx.constrained(inner, lambda x: x[0], alx.at_most(0)))

    @jax.jit
    def step(state):
        x = state["x"]
        values = {"classic": x[0], "auto": x, "phr": x[0], "lagrangian": x[1]}
        values["pid"] = alx.Measurement(x, weight=jnp.array([1, 2]), index=jnp.array([0, 2]))
        duals, _ = alx.observe(state["duals"], alx.penalty(state["duals"], values)[1], update_examples=2)
        update, opt_state = tx.update(jnp.array([1.0, 0]), state["opt_state"], x)
        best = alx.keep_best(state["best"], x, x[0], duals["classic"], x[0])
        return {"x": x + update, "duals": duals, "opt_state": opt_state, "best": best}

    x = jnp.ones(2)
    return {"x": x, "duals": duals, "opt_state": tx.init(x), "best": alx.init_best(x)}, step


def with_orbax(name, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(SAVED / name, like)


def opened(name, library, like):
    if library == "Flax":
        return serialization.from_bytes(like, (SAVED / f"{name}.msgpack").read_bytes())
    return alx.migrate(functools.partial(with_orbax, f"{name}.orbax"), like)


LIBRARIES, FORMATS = ["Flax", "Orbax"], ["format_1", "format_2", "format_3"]


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", FORMATS)
def test_a_saved_state_opens_whole_and_trains_on(name, library):
    """Each file holds `every_kind` after five steps, as the release of its format saved it."""
    fresh, step = every_kind()
    restored = opened(name, library, fresh)
    chex.assert_trees_all_equal_shapes_and_dtypes(restored, fresh)
    assert restored["duals"]["pid"].window.observations.tolist() == [5, 0, 5]
    # Two windows of two have closed, and a fifth observation is waiting.
    classic = restored["duals"]["classic"]
    assert classic.clock.updates == 2 and alx.observe(classic, force=True)[1]
    chex.assert_tree_all_finite(step(restored))


def test_format_3_has_not_changed():
    """A change to what a state holds needs a new format."""
    restored = with_orbax("format_3.orbax", every_kind()[0])
    saved = serialization.msgpack_restore((SAVED / "format_3.msgpack").read_bytes())
    chex.assert_trees_all_equal(serialization.to_state_dict(restored), saved)


@pytest.mark.parametrize("name", FORMATS)
def test_both_libraries_open_the_same_duals_from_a_template_that_has_no_values(name):
    fresh = every_kind()[0]
    expected = opened(name, "Flax", fresh)
    for library in LIBRARIES:
        restored = opened(name, library, jax.eval_shape(lambda: fresh))
        chex.assert_trees_all_equal(*((tree["duals"], tree["opt_state"][1].duals) for tree in (restored, expected)))


def test_format_2_opens_with_every_number_that_is_still_kept():
    restored = serialization.to_state_dict(opened("format_2", "Orbax", every_kind()[0]))
    saved = serialization.msgpack_restore((SAVED / "format_2.msgpack").read_bytes())
    for name, dual in every_kind()[0]["duals"].items():
        new, old = restored["duals"][name], saved["duals"][name][dual.kind][type(dual.method).__name__]
        rows, shared = old["rows"], old["shared"]
        del rows["window"]["magnitude"]
        close((new["side_multiplier"], new["stored_bound"]), (rows["multiplier"], rows["bound"]), 0)
        close((new["window"], new["clock"]), (rows["window"], shared["clock"]), 0)
        if name != "auto":
            close((new["memory"], new["method"]), (rows["memory"], shared["method"]), 0)
    del saved["opt_state"]["0"]["kinked"], saved["opt_state"]["0"]["force"]
    saved["opt_state"]["0"] |= {"room": 0.0, "is_defined": True}
    close((restored["best"], restored["opt_state"]["0"]), (saved["best"], saved["opt_state"]["0"]), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "answer", "price"),
    [("rows", [1, 1], [1, 3]), ("equality", [-0.5, 1.5], 2.5), ("scheduled", [2, 1], 3), ("network", [2, 1], 3)],
)
def test_auto_goes_on_from_format_2_with_no_jump(name, answer, price):
    by_flax, by_orbax = (opened("format_2_runs", library, runs.fresh())[name] for library in LIBRARIES)
    close(*map(jax.tree.leaves, (by_flax, by_orbax)))
    _, (path, multipliers) = runs.train(name, by_flax, 2000)
    close(multipliers[:10], np.stack([by_flax[1].duals.multiplier] * 10), 0.02)
    close(path, np.tile(answer, (2000, 1)), 0.02)
    close(multipliers[-1], price, 0.01)


@pytest.mark.parametrize("library", LIBRARIES)
def test_stacked_states_open_from_format_2(library):
    restored = opened("format_2_runs", library, runs.fresh())["stacked"]
    close((restored.multiplier, restored.clock.updates), (np.array([[2, 2], [4, 4], [6, 6]]), np.full(3, 4)), 0)


def test_format_1_opens_with_every_number_that_it_saved():
    restored = opened("format_1", "Flax", every_kind()[0])
    saved = serialization.msgpack_restore((SAVED / "format_1.msgpack").read_bytes())
    chex.assert_trees_all_equal(restored, opened("format_1", "Orbax", every_kind()[0]))
    for name, old in saved["duals"].items():
        new = restored["duals"][name]
        window = new.window.total.high, new.window.size, new.window.typical_weight, new.window.updates
        close((new.multiplier, new.bound, new.skipped), (old["multiplier"], old["bound"], old["clock"][3]), 0)
        close(np.stack(window, -1), old["ledger"][..., [0, 2, 4, 6]], 0)
        if name != "auto":
            close(serialization.to_state_dict(new.method), old["method"], 0)
            close(serialization.to_state_dict(new.memory), old["memory"], 0)
    close(serialization.to_state_dict(restored["best"]), saved["best"], 0)


@pytest.mark.parametrize("steps", ["300", "3000"])
def test_auto_goes_on_from_format_1_with_no_jump(steps):
    """The file holds this run after 300 steps, when it is still settling, and after 3,000."""
    tx, target = alx.constrained(optax.sgd(0.01), lambda x: x, alx.at_most(1.0, shape=2)), jnp.array([2.0, 4.0])
    like = dict.fromkeys(["300", "3000"], (target, tx.init(target)))
    x, state = serialization.from_bytes(like, (SAVED / "format_1_auto.msgpack").read_bytes())[steps]

    def step(carry, _):
        update, state = tx.update(carry[0] - target, carry[1], carry[0])
        return (carry[0] + update, state), state.duals.multiplier

    _, multipliers = jax.lax.scan(step, (x, state), length=1000)
    close(multipliers[:10], np.tile(state.duals.multiplier, (10, 1)), 0.02)
    close(multipliers[-1], [1, 3], 1e-3)


def test_constrained_around_a_line_search_opens_from_format_1():
    """The file holds this optimizer's state after one step."""
    like = alx.constrained(optax.lbfgs(), jnp.sum, alx.at_most(1.0, multiplier_init=2.0)).init(jnp.ones(2))
    saved = (SAVED / "format_1_lbfgs.msgpack").read_bytes()
    by_template = alx.migrate(lambda template: serialization.from_bytes(template, saved), like)
    for state in (serialization.from_bytes(like, saved), by_template):
        close(
            serialization.to_state_dict(state.inner_state.inner_state),
            serialization.msgpack_restore(saved)["inner_state"],
            0,
        )
        assert state.duals.clock.updates == 1
        chex.assert_trees_all_equal(serialization.from_bytes(like, serialization.to_bytes(state)), state)


methods, SHRINKING = alx.methods, optax.linear_schedule(4.0, 1.0, 100)


def under(method):
    return alx.at_most(1.0, method=method)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax leaves its other reads running.
@pytest.mark.parametrize(
    ("saved", "like", "message"),
    [
        (alx.at_most(1.0), alx.at_least(1.0), "at_least"),
        (alx.at_most(1.0), alx.between(0, 1.0), "between"),
        (alx.at_most(1.0), under(methods.pid()), "PID"),
        (alx.at_most(1.0), alx.at_most(1.0, shape=3), "shape"),
        (under(methods.pid()), under(methods.pid(max_multiplier=2)), "max_multiplier"),
        (under(methods.pid(max_multiplier=2)), under(methods.pid()), "max_multiplier"),
        (
            under(methods.phr(5, None, growth=10)),
            under(methods.phr(5, 0.01, growth=1.01, shrinkage=None)),
            "dual_step|shrinkage",
        ),
        (under(methods.lagrangian(optax.rmsprop(0.1))), under(methods.lagrangian(optax.sgd(0.1, 0.9))), "memory"),
        (alx.at_most(SHRINKING).replace(bound=0.5), alx.at_most(SHRINKING), "scheduled"),
        (alx.at_most(SHRINKING), alx.at_most(SHRINKING).replace(bound=0.5), "scheduled"),
    ],
)
def test_a_template_that_does_not_match_is_refused_by_name(saved, like, message, tmp_path):
    chex.assert_trees_all_equal(save_and_restore(tmp_path / "matching", saved, saved), saved)
    with pytest.raises(ValueError, match=message):
        serialization.from_bytes(like, serialization.to_bytes(saved))
    with pytest.raises(ValueError, match=message):
        save_and_restore(tmp_path, saved, like)
    gc.collect()


def test_migrate_says_when_no_format_matches():
    with pytest.raises(ValueError) as refusal:
        opened("format_2", "Orbax", every_kind()[0] | {"duals": alx.at_most(1.0)})
    assert "in no format of alx" in refusal.value.__notes__[0]


def test_named_states_do_not_restore_into_one():
    saved = serialization.to_bytes({"recall": alx.at_most(1.0)})
    with pytest.raises(ValueError, match="'recall'.* one dual state. Restore into a state built by the same calls"):
        serialization.from_bytes(alx.at_most(1.0, shape=1), saved)


def test_a_later_format_is_refused():
    saved = serialization.to_state_dict(alx.at_most(1.0))
    assert saved["format"] == 3
    with pytest.raises(ValueError, match="format 4"):
        serialization.from_state_dict(alx.at_most(1.0), saved | {"format": 4})


@pytest.mark.slow
def test_a_float32_checkpoint_runs_under_x64(tmp_path):
    saved = alx.observe(alx.at_most(0.0, shape=2, multiplier_init=1.0), jnp.zeros(2))[0]
    with x64():
        like = alx.at_most(0.0, shape=2)
        for state in (
            serialization.from_bytes(like, serialization.to_bytes(saved)),
            save_and_restore(tmp_path, saved, like),
        ):
            state, _ = feed_many(state, jnp.zeros((3, 2)))
            assert state.multiplier.dtype == np.float64 and state.multiplier.tolist() == [1, 1]
