"""`project` and `projected` on seeded families of sets, over four decades of distance."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests.helpers import descend, toward
from tests.projection import families

CASES = {
    "sphere": (2000,),
    "ball": (3,),
    "ellipsoid": (2, 2000),
    "unit_rows": (2000,),
    "orthonormal": (288,),
    "box": (2, 2000),
    "simplex": (50, 2000),
    "polytope": (2, 65),
    "positive_ball": (200,),
    "cone": (3, 100),
    "friction_cones": (12,),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [(name, size) for name, sizes in CASES.items() for size in sizes])
def test_project_converges_to_the_nearest_point_with_its_derivative(name, size):
    converged, point_errors, derivative_errors = families.errors(getattr(families, name), size, 40)
    assert converged.all()
    assert point_errors.max() < 1e-3 and derivative_errors.max() < 2e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "steps"),
    [("ellipsoid", 6, 5000), ("orthonormal", 32, 1000), ("ball", 3, 1000), ("polytope", 65, 40)],
)
def test_projected_descent_on_the_distance_ends_at_the_nearest_point(name, size, steps):
    family, starts, data = families.draw(getattr(families, name), size, 9)

    @jax.jit
    def train(x, datum):
        equality, inequality = (f and (lambda p, f=f: f(p, datum)) for f in (family.equality, family.inequality))
        rate = 1.0 if name == "polytope" else 0.03 / jnp.maximum(jnp.linalg.norm(x), 1)
        tx = alx.projected(optax.sgd(rate), equality, inequality=inequality)
        path, state = descend(tx, toward(x), x, steps)
        return path[-2:], state  # Two steps, so that a cycle between a right and a wrong point fails.

    for x, datum in zip(starts[4:], data[4:], strict=True):
        points, state = train(x, datum)
        assert max(map(np.linalg.norm, points - family.nearest(np.float64(x), np.float64(datum))[None])) < 1e-2
        assert alx.report(state).feasible
