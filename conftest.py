"""Settings shared by the tests and the doctests."""

import jax
import jax.numpy as jnp
import optax
import pytest

import alx

jax.config.update("jax_num_cpu_devices", 4)
# Compiling dominates the run time of these small programs.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(alx=alx, jax=jax, jnp=jnp, optax=optax)
