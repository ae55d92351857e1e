import functools
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import alx
from tests.helpers import MODES, close, mesh, on_replicas, optimised
from tests.integration import job


@functools.cache
def on_one_device(many):
    outcome = job.outcome(jax.jit(functools.partial(job.run, many=many))(job.start(), job.batches()))
    assert all(np.any(multiplier) for multiplier in jax.tree.leaves(outcome[1:]))
    return outcome


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES[1:])
def test_four_replicas_reproduce_one_device(mode):
    def run(state, shards):
        return job.run(state, jax.tree.map(lambda x: x.swapaxes(0, 1), shards), axis_name="batch")

    by_row = jax.tree.map(lambda x: x.swapaxes(0, 1), job.batches())
    close(job.outcome(on_replicas(mode, run, job.start(), by_row)), on_one_device(False), 1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("rows", "columns"), [(3, 2), (70, 80)], ids=["tall", "matrix-free"])
@pytest.mark.slow
def test_the_other_jacobians_reproduce_one_device(mode, rows, columns):
    def update(x, batch, axis_name="batch"):
        tx = alx.projected(optax.sgd(0.1), inequality=lambda x: batch.mean(0) @ jnp.sin(x) - 0.01, axis_name=axis_name)
        return tx.update(jnp.ones(columns), tx.init(x), x)[0]

    x, batch = np.zeros(columns), np.random.default_rng(0).normal(size=(4, rows, columns))
    expected = jax.jit(functools.partial(update, axis_name=None))(x, batch)
    assert not np.allclose(expected, -0.1)
    close(on_replicas(mode, update, x, batch), expected, 1e-5)


@pytest.mark.parametrize(("kind", "many"), [(AxisType.Auto, False), (AxisType.Explicit, True)])
@pytest.mark.slow
def test_a_sharded_batch_and_sharded_parameters_reproduce_one_device(kind, many):
    expected, (params, _, duals) = on_one_device(many), job.start()
    with jax.set_mesh(mesh((2, 2), ("data", "model"), kind)):
        params = jax.device_put(params, jax.P(None, "model"))
        state = params, job.optimizer().init(params), duals
        state = jax.jit(functools.partial(job.run, many=many))(
            state, jax.device_put(job.batches(), jax.P(None, "data"))
        )
    assert not state[0]["w"].is_fully_replicated
    close(job.outcome(state), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "constraints",
    [
        {"equality": lambda w: [(w**2).mean() - 1, w.sum()]},
        {"equality": lambda w: (w**2).sum(1) - 1, "inequality": jnp.negative},
    ],
    ids=["dense", "matrix-free"],
)
def test_the_compiled_projection_gathers_no_parameters(kind, constraints):
    tx, w = alx.projected(optax.sgd(0.1), **constraints), np.random.default_rng(0).uniform(size=(74, 22)) / 3
    expected = jax.jit(tx.update)(np.cos(50 * w), tx.init(w), w)[0]
    with jax.set_mesh(mesh((2, 2), ("data", "model"), kind)):
        gradient, w = jax.device_put((np.cos(50 * w), w), jax.P("data", "model"))
        compiled = optimised(jax.jit(tx.update).lower(gradient, tx.init(w), w))
        close(compiled(gradient, tx.init(w), w)[0], expected, 1e-4)
    assert "37,11]" in compiled.as_text()
    assert not re.search(r"all-gather|74,22\]|\[1628\]", compiled.as_text())


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 6])
def test_collectives_do_not_grow_with_the_constraints(count):
    duals = [alx.at_most(0.0, shape=n + 1, method=alx.methods.lagrangian()) for n in range(count)] * 3

    def values(x):
        dense = [x[0] * jnp.ones(n + 1) for n in range(count)]
        indexed = [alx.Measurement(x * n, index=x.astype(int)) for n in range(count)]
        return dense + [alx.Measurement(v, weight=x[0]) for v in dense] + indexed

    for function in (alx.penalty, alx.observe):
        call = jax.shard_map(
            lambda duals, x, f=function: f(duals, values(x), axis_name="batch"),
            mesh=mesh(),
            in_specs=(jax.P(), jax.P("batch")),
            out_specs=jax.P(),
        )
        lowered = jax.jit(call).lower(duals, jnp.ones(4))
        assert len(
            re.findall(r" (all-reduce|all-gather|all-to-all|collective-permute)[-\w]*\(", optimised(lowered).as_text())
        ) in (1, 2)


@pytest.mark.skipif(
    not socket.gethostbyname(socket.gethostname()).startswith("127."), reason="Gloo would leave loopback"
)
@pytest.mark.slow
def test_two_processes_reproduce_one(tmp_path):
    def train(processes):
        path = tmp_path / f"{processes}.npz"
        command = [
            sys.executable,
            "-m",
            "examples.multi_process",
            "--local",
            str(processes),
            "--save",
            str(path),
        ]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=200)
        return dict(np.load(path))

    one = train(1)
    assert all(array.any() for array in one.values())
    close(train(2), one, 1e-4)
