"""Settings shared by the tests and the doctests."""

import functools
import inspect
import os

import jax
import jax.numpy as jnp
import optax
import pytest

import alx
from alx.multipliers import fusing

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# Compiling is nearly all of the time that these small programs take.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def lenient(function):
    """Optax mixes its integer counts with floats. Its optimizers and schedules alone are spared strict promotion."""

    @functools.wraps(function)
    def call(*args, **options):
        with jax.numpy_dtype_promotion("standard"):
            made = function(*args, **options)
        if isinstance(made, optax.GradientTransformation):
            return type(made)(*map(lenient, made))
        return lenient(made) if inspect.isfunction(made) else made

    return call


for module in (optax, optax.contrib, optax.projections):
    for name, function in inspect.getmembers(module, inspect.isfunction):
        if name not in ("chain", "with_extra_args_support"):  # Alx's wrappers run inside these.
            setattr(module, name, lenient(function))


optax.MultiSteps.update = lenient(optax.MultiSteps.update)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(alx=alx, jax=jax, jnp=jnp, optax=optax)


@pytest.fixture(autouse=True, scope="module")
def _as_on_one_device(request):
    """Most users have one device, where small updates are fused. The tests of scale-out take the other way."""
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu" and request.path.name != "test_scale_out.py":
            patch.setattr(fusing, "is_one_cpu", lambda: True)
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """They would add up to many gigabytes."""
    yield
    jax.clear_caches()
