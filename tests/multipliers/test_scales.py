import jax
import jax.numpy as jnp
import numpy as np
import pytest

import alx
from alx._numerics import exponent
from alx.multipliers.scales import scales_of
from tests.helpers import close


@pytest.mark.parametrize(
    ("kind", "bound", "violation", "scales"),
    [
        ("at_most", [1, 1024], [1, 1024], [2**-8, 1]),
        ("at_most", [1, 4], [1, 4], [1, 1]),  # As one unit may have them.
        ("at_most", [1, 1024], [512, 1024], [1, 1]),  # The bound alone is small.
        ("at_most", [1024, 1024], [1, 1024], [1, 1]),  # The violations alone are.
        ("equal_to", [0, 1024], [1e-8, 1024], [1, 1]),
        ("between", [[1, 1024]], [[1, 1024]], [[1, 1]]),  # The two sides of an element have one unit.
        ("between", [[0, 1], [0, 1024]], [[1, 0], [0, 1024]], [[2**-8] * 2, [1, 1]]),
    ],
)
def test_an_element_is_small_only_if_its_bound_and_its_violations_both_are(kind, bound, violation, scales):
    assert scales_of(kind, jnp.array(bound, float), exponent(jnp.array(violation, float))).tolist() == scales


def test_exponents_agree_with_numpy():
    x = np.float32([1, -1.99, 2, 0.3, 1e-30, -3e38])
    assert exponent(jnp.asarray(x)).tolist() == (np.frexp(x)[1] - 1).tolist()


def test_pressure_weighs_elements_in_different_units_alike():
    bound = jnp.array([1.0, 1024.0])
    slope = jax.grad(lambda x: alx.pressure(alx.at_most(bound), x * bound))(jnp.full(2, 2.0))
    close(slope[1] / slope[0], 4**2, 1e-5)  # Where their own units would make it 1024².
