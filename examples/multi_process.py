"""Constrained regression across processes, on JAX's own distributed runtime.

On a cluster that JAX recognises (Slurm, Open MPI, Kubernetes, Cloud TPU), start this on every host:

    python -m examples.multi_process

To try it on one machine, with two CPU processes joined on loopback:

    python -m examples.multi_process --local 2
"""

import argparse
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import alx

ROWS, FEATURES, BATCH, STEPS = 256, 8, 64, 500


def train():
    """The same code for any number of processes. Each feeds its own share of every batch."""
    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, FEATURES))
    y = x[:, 0] + 0.5 * x[:, 1] + 0.1 * random.normal(size=ROWS) + 1

    # A projection holds |w| = 1, and the optimizer carries a multiplier for the mean prediction.
    sgd = alx.projected(optax.sgd(0.02), lambda p, x: p["w"] @ p["w"] - 1, axis_name="batch")
    tx = alx.constrained(sgd, lambda p, x: predict(p, x).mean(), alx.at_least(1.0), axis_name="batch")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("batch")), out_specs=jax.P())
    def step(state, batch):
        (params, opt_state, duals), (x, y, rows) = state, batch

        def objective(params):
            out = predict(params, x)
            loss, first_group = jnp.mean((out - y) ** 2), x[:, 0] > 0
            values = {
                "group mean": alx.Measurement(
                    jnp.sum(out * first_group) / jnp.maximum(first_group.sum(), 1), weight=first_group.sum()
                ),
                "each row": alx.Measurement(out, index=rows),
                "spread": jnp.mean(out**2),
            }
            penalty, violations = alx.penalty(duals, values, axis_name="batch")
            return lax.pmean(loss, "batch") + penalty, (loss, violations)

        grads, (loss, violations) = jax.grad(objective, has_aux=True)(params)
        updates, opt_state = tx.update(lax.pmean(grads, "batch"), opt_state, params, constraint_args=(x,), value=loss)
        duals, _ = alx.observe(duals, violations, loss=loss, axis_name="batch")
        return optax.apply_updates(params, updates), opt_state, duals

    params = {"w": jnp.ones(FEATURES), "b": jnp.zeros(())}
    duals = {
        "group mean": alx.at_most(1.55),
        "each row": alx.at_most(3.1, shape=ROWS),
        "spread": alx.equal_to(1.9),
    }
    state = jax.device_put(jax.device_get((params, tx.init(params), duals)), jax.NamedSharding(mesh, jax.P()))
    for _ in range(STEPS):
        rows = np.split(random.integers(ROWS, size=BATCH), jax.process_count())[jax.process_index()]
        batch = jax.make_array_from_process_local_data(
            jax.NamedSharding(mesh, jax.P("batch")), (x[rows], y[rows], rows)
        )
        state = jax.block_until_ready(step(state, batch))
    return jax.device_get(state)


def predict(params, x):
    return x @ params["w"] + params["b"]


def start_local_processes(count):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        sys.exit("Gloo listens on the address of the hostname, which here is not loopback. Map it to 127.0.0.1.")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "examples.multi_process", *sys.argv[1:], "--port", str(port)]
    workers = [subprocess.Popen([*command, "--process-id", str(i)]) for i in range(count)]
    sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419 (wait for every one)


def join_on_loopback(count, process_id, port):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, count, process_id, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--local", type=int, help="start this many CPU processes on this machine")
    parser.add_argument("--save", help="an .npz file for the parameters and multipliers")
    parser.add_argument("--process-id", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.local is None:
        jax.distributed.initialize()
    elif args.process_id is None:
        start_local_processes(args.local)
    else:
        join_on_loopback(args.local, args.process_id, args.port)
    params, opt_state, duals = train()
    if jax.process_index() == 0:
        print(f"Trained on {jax.process_count()} process(es)\n{alx.report({'optimizer': opt_state, **duals})}")
        if args.save:
            multipliers = {name: dual.multiplier for name, dual in (duals | {"mean": opt_state.duals}).items()}
            np.savez(args.save, **params, **multipliers)


if __name__ == "__main__":
    main()
