"""The memory that `finish` takes on an MLP with a million parameters, in copies of them.

It adds XLA's count of a step's temporary buffers to the most that is alive between passes. The data come in batches.
Run from the repository's root: python -m benchmarks.finishing_memory
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from alx.training.landscape import Landscape
from alx.training.search import Search

import alx

WIDTH, ROWS, BATCH = 1000, 1024, 128
random = np.random.default_rng(0)
PARAMS = [random.normal(0, WIDTH**-0.5, shape).astype(np.float32) for shape in ((WIDTH, WIDTH), WIDTH)]
GROUPS = random.integers(10, size=ROWS)
X = (random.normal(size=(ROWS, WIDTH)) + 0.3 * random.normal(size=(10, WIDTH))[GROUPS]).astype(np.float32)
BATCHES = list(zip(*(np.split(column, ROWS // BATCH) for column in (X, GROUPS, np.arange(ROWS))), strict=True))
CASES = {
    "One gap": (lambda z, b: alx.rates.demographic_parity(z, b[1] < 5), alx.between(-0.005, 0.005)),
    "45 gaps": (lambda z, b: alx.rates.demographic_parity(z, b[1], num_groups=10), alx.between(-0.1, 0.1, shape=45)),
    "1,024 indexed rows": (lambda z, b: alx.Measurement(z, index=b[2]), alx.at_most(1.0, shape=ROWS)),
}


def measure(value, dual):
    land = Landscape(PARAMS, lambda p, b: value(jnp.tanh(b[0] @ p[0]) @ p[1], b), dual, [None], batches=BATCHES)
    step, at, peaks = land._step, land.at, []

    def alive():
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays()}.values())

    def counted_step(*args):
        compiled = step.lower(*args).compile()
        memory = compiled.memory_analysis()
        peaks.append(alive() + memory.temp_size_in_bytes + memory.output_size_in_bytes)
        return step(*args)

    def counted_at(move):
        peaks.append(alive() + size)  # The moved parameters.
        return at(move)

    size, land._step, land.at = sum(leaf.nbytes for leaf in PARAMS), counted_step, counted_at
    search, start = Search(land, lambda line: None), time.process_time()
    outside, inside = np.sum(search.best.excess > 0), search.worst(search.run()) <= 0
    return f"{outside} | {inside} | {land.passes} | {max(peaks) / size:.0f} | {time.process_time() - start:.0f}"


def main():
    print("| Constraint | Broken at first | Ends inside | Passes | Copies of the parameters | CPU seconds |")
    for name, case in CASES.items():
        print(f"| {name} | {measure(*case)} |", flush=True)


if __name__ == "__main__":
    main()
