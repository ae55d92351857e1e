"""Seeded families of sets, each with a nearest point that is known in float64 without alx.

A family is a function of a size and a random generator. `data` is passed to the constraints and to `nearest`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import alx


class Family(NamedTuple):
    shape: tuple
    data: np.ndarray
    nearest: Callable
    equality: Callable | None = None
    inequality: Callable | None = None


def on_ellipsoid(x, weights):
    """The point is x / (1 + λ·weights), for the one λ at which that is on the ellipsoid and the Hessian is positive."""
    top = weights.max()

    def point(log_least):  # Of the least denominator, so that a λ close to its pole keeps its digits.
        return x / (1 - weights / top + np.exp(log_least) * weights / top)

    return point(optimize.brentq(lambda t: weights @ point(t) ** 2 - 1, -40, 40, xtol=1e-15))


def in_polytope(x, normals, room):
    """Lawson and Hanson's reduction of the least-distance problem to non-negative least squares."""
    scale = np.linalg.norm(x) + 1
    system, unit = np.vstack([-normals.T, (normals @ x - room) / scale]), np.eye(len(x) + 1)[-1]
    residual = system @ optimize.nnls(system, unit, maxiter=100_000)[0] - unit
    return x - scale * residual[:-1] / residual[-1]


def in_simplex(x, total):
    ordered = np.sort(x)[::-1]
    return np.maximum(x - ((ordered.cumsum() - total) / np.arange(1, len(x) + 1)).max(), 0)


def in_cone(x, slope):
    """‖u‖ ≤ slope·t, for x = (u, t)."""
    u, t = x[:-1], x[-1]
    radius = np.linalg.norm(u)
    height = max(slope * radius + t, 0) / (1 + slope**2)
    return x if radius <= slope * t else np.append(u / (radius or 1) * slope * height, height)


def polar_factor(x):
    u, _, vt = np.linalg.svd(x, full_matrices=False)
    return u @ vt


def sphere(size, random):
    return Family((size,), random.uniform(0.5, 2), lambda x, r: r * x / np.linalg.norm(x), lambda p, r: p @ p - r**2)


def ball(size, random):
    def nearest(x, centre):
        return centre + (x - centre) / max(np.linalg.norm(x - centre), 1)

    return Family((size,), random.normal(size=size) / size**0.5, nearest, None, lambda p, c: jnp.linalg.norm(p - c) - 1)


def ellipsoid(size, random):
    return Family((size,), 10 ** random.uniform(-1, 1, size), on_ellipsoid, lambda p, w: w @ p**2 - 1)


def unit_rows(size, random):
    def nearest(x, radii):
        return x * (radii / np.linalg.norm(x, axis=1))[:, None]

    return Family((size // 2, 2), random.uniform(0.5, 2, size // 2), nearest, lambda p, r: (p**2).sum(1) - r**2)


def orthonormal(size, random):
    columns = round((size / 2) ** 0.5)
    equality = lambda w, r: w.T @ w - r**2 * jnp.eye(columns)  # noqa: E731
    return Family((2 * columns, columns), random.uniform(0.5, 2), lambda x, r: r * polar_factor(x), equality)


def box(size, random):
    ends = random.uniform(0.5, 2, size) / size**0.5
    return Family((size,), ends, lambda x, e: x.clip(-e, e), None, lambda p, e: (p - e, -p - e))


def simplex(size, random):
    return Family((size,), random.uniform(0.5, 2), in_simplex, lambda p, total: p.sum() - total, lambda p, _: -p)


def polytope(size, random):
    normals = np.random.default_rng(size).normal(size=(3 * size + 5, size)).astype(np.float32)
    room = random.uniform(0.5, 1.5, len(normals))
    return Family((size,), room, lambda x, h: in_polytope(x, normals, h), None, lambda p, h: normals @ p - h)


def positive_ball(size, random):
    def nearest(x, radius):
        return x.clip(0) / max(np.linalg.norm(x.clip(0)) / radius, 1)

    return Family((size,), random.uniform(0.5, 2), nearest, None, lambda p, r: (-p, p @ p - r**2))


def cone(size, random):
    """Turned by a reflection and moved off the origin. It is so wide that many points project onto its apex."""
    slope, mirror = 0.5 / size**0.5, np.float32(np.cos(np.arange(size) + 1))
    reflect = lambda v: v - 2 * mirror * (mirror @ v) / (mirror @ mirror)  # noqa: E731

    def inequality(p, apex):
        turned = reflect(p - apex)
        return jnp.linalg.norm(turned[:-1]) - slope * turned[-1]

    nearest = lambda x, apex: apex + reflect(in_cone(reflect(x - apex), slope))  # noqa: E731
    return Family((size,), random.normal(size=size) / size**0.5, nearest, None, inequality)


def friction_cones(size, random):
    def nearest(x, slopes):
        return np.array(list(map(in_cone, x, slopes)))

    inequality = lambda p, slopes: jnp.linalg.norm(p[:, :2], axis=1) - slopes * p[:, 2]  # noqa: E731
    return Family((size // 3, 3), random.uniform(0.3, 1, size // 3), nearest, None, inequality)


def draw(make, size, count, seed=0):
    """A family, and stacked starts and data. The starts' lengths span four decades around the size of the set."""
    random = np.random.default_rng(seed)
    members = [make(size, random) for _ in range(count)]
    starts = random.normal(size=(count, *members[0].shape))
    starts = [x * length / np.linalg.norm(x) for x, length in zip(starts, np.geomspace(1e-2, 1e2, count), strict=True)]
    return members[0], np.float32(starts), np.float32([member.data for member in members])


def errors(make, size, count, seed=0):
    """For each start: whether `project` converged, and the errors of its point and of its derivative.

    The point's error is relative to the size of the set or of the start, whichever is greater. The derivative is
    compared with central differences along one direction in the start and one in the data, relative to its length.
    """
    family, starts, data = draw(make, size, count, seed)
    random = np.random.default_rng(seed + 1)
    probe = np.float32(random.normal(size=family.shape))

    def reading(x, data):
        point, outcome = alx.project(x, family.equality, inequality=family.inequality, constraint_args=(data,))
        return jnp.sum(probe * point), (point, outcome.converged)

    solve, rows = jax.jit(jax.grad(reading, (0, 1), has_aux=True)), []
    for given in zip(starts, data, strict=True):
        gradients, (point, converged) = jax.device_get(solve(*given))
        x, datum = (np.asarray(part, float) for part in given)
        exact, slope_errors = family.nearest(x, datum), []
        for moves_x, gradient in zip((True, False), gradients, strict=True):
            direction = random.normal(size=gradient.shape)
            shift = 1e-7 * direction / np.linalg.norm(direction) * np.linalg.norm(x if moves_x else datum)
            ends = [family.nearest(*((x + s, datum) if moves_x else (x, datum + s))) for s in (shift, -shift)]
            error = abs(np.sum(probe * (ends[0] - ends[1])) / 2 - np.sum(gradient * shift))
            length = max(np.linalg.norm(gradient), np.linalg.norm(probe) / max(np.linalg.norm(x), 1))
            slope_errors.append(error / (length * np.linalg.norm(shift) / gradient.size**0.5))
        rows.append((converged, np.linalg.norm(point - exact) / max(np.linalg.norm(x), 1), np.max(slope_errors)))
    converged, point_errors, slope_errors = np.transpose(rows)
    return converged > 0, point_errors, slope_errors
