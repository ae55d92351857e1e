"""Settings shared by the tests and the doctests."""

import os

import jax
import jax.numpy as jnp
import optax
import pytest

import alx

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile", action="store_true", help="turn XLA's optimisations off, as the default run does"
    )


def pytest_configure(config):
    """Compiling is nearly all of the default run's time, so it optimises less. Other runs compile as for users."""
    if config.option.markexpr == "not slow" or config.option.quick_compile:
        jax.config.update("jax_disable_most_optimizations", True)
        if jax.__version_info__ < (0, 11):
            os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(alx=alx, jax=jax, jnp=jnp, optax=optax)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """They would add up to many gigabytes."""
    yield
    jax.clear_caches()
