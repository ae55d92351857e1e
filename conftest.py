"""Settings shared by the tests and the doctests."""

import os

import jax
import jax.numpy as jnp
import optax
import pytest

import alx

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

# Compiling is nearly all of the time that these small programs take.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(alx=alx, jax=jax, jnp=jnp, optax=optax)
