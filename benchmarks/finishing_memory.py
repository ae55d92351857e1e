"""The host memory that `finish` takes on an MLP with a million parameters, in copies of them.

It is the peak of what NumPy and SciPy allocate. The device holds the model, a moved copy, and one batch's gradient.
Run from the repository's root: python -m benchmarks.finishing_memory
"""

import time
import tracemalloc

import jax.numpy as jnp
import numpy as np

import alx

WIDTH, ROWS, BATCH = 1000, 256, 128
random = np.random.default_rng(0)
PARAMS = [random.normal(0, WIDTH**-0.5, shape).astype(np.float32) for shape in ((WIDTH, WIDTH), WIDTH)]
GROUPS = random.integers(10, size=ROWS)
X = (random.normal(size=(ROWS, WIDTH)) + 0.3 * random.normal(size=(10, WIDTH))[GROUPS]).astype(np.float32)
LABELS = jnp.tanh(X @ PARAMS[0]) @ PARAMS[1] + 0.3 * random.normal(size=ROWS)
BATCHES = list(zip(*(np.split(column, ROWS // BATCH) for column in (X, GROUPS, np.arange(ROWS))), strict=True))
CASES = {
    "One gap": (lambda z, b: alx.rates.demographic_parity(z, b[1] < 5), alx.between(0.1, 0.15)),
    "45 gaps": (lambda z, b: alx.rates.demographic_parity(z, b[1], num_groups=10), alx.between(-0.1, 0.1, shape=45)),
    "256 indexed rows": (lambda z, b: alx.Measurement(z, index=b[2]), alx.at_most(1.0, shape=ROWS)),
}


def measure(value, dual):
    def terms(params, batch):
        scores = jnp.tanh(batch[0] @ params[0]) @ params[1]
        return jnp.mean((scores - LABELS[batch[2]]) ** 2), value(scores, batch)

    tracemalloc.start()
    start = time.process_time()
    _, report = alx.finish(PARAMS, terms, dual, batches=BATCHES, progress=False)
    copies = tracemalloc.get_traced_memory()[1] / sum(leaf.nbytes for leaf in PARAMS)
    tracemalloc.stop()
    return f"{report.feasible} | {report.restoration.passes} | {copies:.0f} | {time.process_time() - start:.0f}"


def main():
    print("| Constraint | Ends inside | Passes | Copies of the parameters | CPU seconds |")
    for name, case in CASES.items():
        print(f"| {name} | {measure(*case)} |", flush=True)


if __name__ == "__main__":
    main()
