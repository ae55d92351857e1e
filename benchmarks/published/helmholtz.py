"""PECANN's Helmholtz problem, through `alx.fit` with L-BFGS.

The equation is Δu + u = f on [−1, 1]², with the solution sin(πx)·sin(4πy). The loss is the sum of the squared
residuals at 512 Sobol points, and u is held to its true value at 256 points of the boundary. The network has three tanh
layers of 30 and runs in float64. L-BFGS remembers 100 steps, which is PyTorch's default.

The authors' notebook reaches a relative L2 error of 1.7e-4 on a grid of 64 × 64. It calls PyTorch's L-BFGS 5,000 times,
and each call takes 20 steps with 21 to 25 evaluations of the gradient, so it uses about 105,000 or more.

Run from the repository's root: python -m benchmarks.published.helmholtz [--steps 50000] [--seeds 0 1 2]

References:
    Basir and Senocak, 2022. Physics and equality constrained artificial neural networks: application to forward and
    inverse problems with multi-fidelity data fusion. The notebook is in github.com/HiPerSimLab/PECANN.
"""

import argparse
import collections
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.stats import qmc

import alx

WIDTHS, MEMORY = (2, 30, 30, 30, 1), 100
DEVIATION = 3**-0.5  # That of a uniform coordinate. The inputs are divided by it.


def exact(points):
    return np.sin(np.pi * points[:, 0]) * np.sin(4 * np.pi * points[:, 1])


def source(points):
    return (1 - 17 * np.pi**2) * exact(points)


def sample(rng):
    """The points inside the square, and those on its four sides."""
    inside, (x, y) = 2 * qmc.Sobol(2, seed=rng).random(512) - 1, 2 * qmc.Sobol(2, seed=rng).random(64).T - 1
    one = np.ones(64)
    return inside, np.concatenate([np.c_[x, one], np.c_[x, -one], np.c_[one, y], np.c_[-one, y]])


def initial(rng):
    """Glorot's normal weights, and biases of 0."""
    return [(rng.normal(size=(m, n)) * (2 / (m + n)) ** 0.5, np.zeros(n)) for m, n in itertools.pairwise(WIDTHS)]


def network(params, points):
    """u and Δu. Each layer carries its first derivatives and its Laplacian forward, by the chain rule."""
    value, along_x, along_y, laplacian = points / DEVIATION, *np.eye(2)[:, None] / DEVIATION, np.zeros((1, 2))
    for weight, bias in params[:-1]:
        value, along_x, along_y = jnp.tanh(value @ weight + bias), along_x @ weight, along_y @ weight
        slope = 1 - value**2
        laplacian = slope * (laplacian @ weight - 2 * value * (along_x**2 + along_y**2))
        along_x, along_y = slope * along_x, slope * along_y
    weight, bias = params[-1]
    return (value @ weight + bias)[:, 0], (laplacian @ weight)[:, 0]


def relative_error(params):
    grid = np.array([*itertools.product(np.linspace(-1, 1, 64), repeat=2)])
    return np.linalg.norm(network(params, grid)[0] - exact(grid)) / np.linalg.norm(exact(grid))


def counted(counts, name):
    """The identity, which adds 1 to `counts[name]` whenever a backward pass runs through it."""

    def backward(_, cotangent):
        jax.debug.callback(lambda: counts.update([name]))
        return (cotangent,)

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), backward)
    return identity


def solve(seed, steps):
    rng, counts = np.random.default_rng(seed), collections.Counter()
    inside, edge = sample(rng)

    def terms(params):
        u, laplacian = network(params, inside)
        loss = jnp.sum((laplacian + u - source(inside)) ** 2)
        return counted(counts, "loss")(loss), counted(counts, "boundary")(network(params, edge)[0])

    duals, optimizer = alx.equal_to(exact(edge)), optax.lbfgs(memory_size=MEMORY)
    return alx.fit(terms, initial(rng), duals, optimizer, steps, progress=False), counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print("| Seed | Relative L2 error | Gradients of the loss | Gradients of the boundary | CPU seconds |")
    for seed in args.seeds:
        start = time.process_time()
        result, counts = solve(seed, args.steps)
        error, seconds = relative_error(result.params), time.process_time() - start
        print(f"| {seed} | {error:.2e} | {counts['loss']:,} | {counts['boundary']:,} | {seconds:.0f} |")
        print(result, flush=True)


if __name__ == "__main__":
    main()
