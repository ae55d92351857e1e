import functools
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
from tests.helpers import close, mesh
from tests.integration import job

SAVED = Path(__file__).parent / "checkpoints"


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


def test_a_state_saved_in_format_1_loads_whole_and_trains_on():
    """The file holds `every_kind` after five steps, written by `flax.serialization.to_bytes`."""
    fresh, step = every_kind()
    saved = (SAVED / "format_1.msgpack").read_bytes()
    restored = serialization.from_bytes(fresh, saved)
    chex.assert_trees_all_equal_shapes_and_dtypes(restored, fresh)
    # Two windows of two have closed, and a fifth observation is waiting.
    classic = restored["duals"]["classic"]
    assert alx.metrics(classic)["constraint/updates"] == 2 and alx.observe(classic, force=True)[1]
    state = fresh
    for _ in range(5):
        state = step(state)
    close(step(restored), step(state), 1e-4)
    assert np.isfinite(restored["best"].loss)
