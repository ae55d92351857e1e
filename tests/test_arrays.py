import jax
import jax.numpy as jnp
import numpy as np
import pytest

from alx._arrays import all_finite


@pytest.mark.parametrize("size", [(), (99,)])
def test_all_finite_agrees_with_numpy_at_any_magnitude(size):
    check = jax.jit(all_finite)
    for number in (0.0, 1e-45, 1e30, -3e38, np.inf, -np.inf, np.nan):
        tree = {"x": jnp.full(size, number), "narrow": jnp.float16(6e4), "z": 3e38j, "count": 1}
        assert check(tree) == np.isfinite(number)
