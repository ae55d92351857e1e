"""Training loops and replica runners that the tests share."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import alx

DEVICES = 4


def close(actual, expected, tolerance=1e-6):
    """Assert that two pytrees agree within `tolerance`, relative or absolute. NaN agrees with nothing."""
    if isinstance(actual, jax.Array | np.ndarray | float):
        expected = np.asarray(expected)

    def compare(a, e):
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(e, float), tolerance, tolerance, equal_nan=False)

    jax.tree.map(compare, actual, expected)


def feed(state, violations, **options):
    for violation in violations:
        state, _ = alx.observe(state, violation, **options)
    return state


def feed_many(state, violations, **options):
    """Like `feed`, in one scan. Also returns the multiplier and the flag after each observation."""

    def step(state, violation):
        state, updated = alx.observe(state, violation, **options)
        return state, (state.multiplier, updated)

    return lax.scan(step, state, violations)


def slope(state, value):
    return jax.grad(lambda g: alx.penalty(state, g)[0])(value)


def p1(x, noise):
    """Minimise ½(x − 2)². With x ≤ 1 the answer is x = 1 and λ = 1."""
    return 0.5 * (x - 2) ** 2, x


def minimize(problem, start, duals, optimizer, steps, *, path="values", seed=0, inputs=None, **options):
    """Train on problem(x, noise) -> (loss, values). Returns the path of x and the last duals.

    `path` is "gradients" for `value_and_grad`, and "values" or "no loss" for `penalty` and `observe`.
    """

    def by_values(x, duals, noise):
        def objective(x):
            loss, values = problem(x, noise)
            penalty, violations = alx.penalty(duals, values)
            return loss + penalty, (loss, violations)

        gradient, (loss, violations) = jax.grad(objective, has_aux=True)(x)
        return loss, gradient, alx.observe(duals, violations, loss=loss if path == "values" else None, **options)[0]

    def step(carry, noise):
        x, opt_state, duals = carry
        differentiate = functools.partial(alx.value_and_grad(problem), **options) if path == "gradients" else by_values
        _, gradient, duals = differentiate(x, duals, noise)
        update, opt_state = optimizer.update(gradient, opt_state, x)
        return (x + update, opt_state, duals), x + update

    x = jnp.asarray(start, float)
    inputs = np.random.default_rng(seed).normal(size=steps) if inputs is None else inputs
    (_, _, duals), path_of_x = lax.scan(step, (x, optimizer.init(x), duals), inputs)
    return path_of_x, duals


def descend(tx, loss, start, steps):
    """Train with a transformation alone. Returns the path of the parameters and the last state."""

    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    start = jnp.asarray(start, float) if isinstance(start, list | float) else start
    (_, state), path = lax.scan(step, (start, tx.init(start)), length=steps)
    return path, state


def toward(target):
    return lambda x: 0.5 * jnp.sum((x - jnp.asarray(target)) ** 2)


def optimised(lowered):
    """Compiled as it is for users. The other tests turn XLA's optimisations off, to compile faster."""
    options = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    return lowered.compile(options | ({"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}))


@contextlib.contextmanager
def x64():
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)


def require_devices(count):
    if jax.default_backend() != "cpu" and jax.device_count() < count:
        pytest.skip(f"needs {count} accelerators")


def mesh(shape=(DEVICES,), names=("batch",), kind=jax.sharding.AxisType.Auto):
    require_devices(np.prod(shape))
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape), devices=jax.devices()[: np.prod(shape)])


def on_replicas(mode, function, state, batch, devices=DEVICES):
    """function(state, shard) on each replica, over the axis "batch". Asserts that all get the same result."""
    if mode.startswith("shard_map"):
        specs = {
            "in_specs": (jax.P(), jax.P("batch")),
            "mesh": mesh((devices,)),
            "check_vma": mode == "shard_map",
        }
        if mode == "shard_map":  # The types prove that the result is replicated.
            return jax.jit(jax.shard_map(function, out_specs=jax.P(), **specs))(state, batch)
        stacked = lambda *args: jax.tree.map(lambda x: x[None], function(*args))  # noqa: E731
        results = jax.jit(jax.shard_map(stacked, out_specs=jax.P("batch"), **specs))(state, batch)
    else:
        require_devices(devices if mode == "pmap" else 1)
        shards = jax.tree.map(lambda x: np.reshape(x, (devices, -1, *np.shape(x)[1:])), batch)
        mapped = getattr(jax, mode)(function, axis_name="batch", in_axes=(None, 0))
        results = (jax.jit(mapped) if mode == "vmap" else mapped)(state, shards)
    for leaf in map(np.asarray, jax.tree.leaves(results)):
        np.testing.assert_array_equal(leaf, np.broadcast_to(leaf[0], leaf.shape))
    return jax.tree.map(lambda x: np.asarray(x)[0], results)


MODES = ["vmap", "pmap", "shard_map", "shard_map without check_vma"]
