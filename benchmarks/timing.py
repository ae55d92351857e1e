"""Timing whole jitted steps against each other, interleaved within one run."""

import argparse
import os
import platform
import re
import time
from pathlib import Path

import jax
import numpy as np


def pin_to_one_core():
    """Call before JAX starts. On two cores a step with more work can measure faster than one with less."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def clock():
    """Seconds. On one pinned CPU core it is the process's own time, which other programs do not disturb."""
    is_pinned = jax.default_backend() == "cpu" and len(os.sched_getaffinity(0)) == 1
    return time.process_time() if is_pinned else time.perf_counter()


def hardware():
    device = jax.devices()[0]
    if device.platform != "cpu":
        return f"{device.device_kind}, JAX {jax.__version__}"
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{name[1] if name else platform.machine()}, {cores} core(s), JAX {jax.__version__}"


class Case:
    """A step(state, batch) -> state, jitted with its state donated, as a training loop calls it."""

    def __init__(self, step, state, batch):
        self.state, self.batch = jax.tree.map(jax.numpy.array, (state, batch))
        self.step = jax.jit(step, donate_argnums=0)
        start = clock()
        memory = self.step.lower(self.state, self.batch).compile().memory_analysis()
        self.compile_time = clock() - start
        self.peak_memory = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        self.peak_memory += memory.output_size_in_bytes - memory.alias_size_in_bytes

    def run(self, steps):
        for _ in range(steps):
            self.state = self.step(self.state, self.batch)
        jax.block_until_ready(self.state)


def interleave(cases, steps, rounds):
    """Seconds per step for each case in each round. The order is shuffled every round."""
    random, times = np.random.default_rng(0), {name: [] for name in cases}
    for case in cases.values():
        case.run(steps)
    for _ in range(rounds):
        for name in random.permutation(list(cases)):
            start = clock()
            cases[name].run(steps)
            times[name].append((clock() - start) / steps)
    return {name: np.array(seconds) for name, seconds in times.items()}


def compare(title, cases, pairs, steps, rounds):
    """Print and return the median ratio of times for each (case, baseline). Compile time and memory are printed too."""
    times = interleave(cases, steps, rounds)
    print(f"\n{title}\n| Case | Against | Step, ms | Time | Compile time | Peak memory |")
    for name, base in pairs:
        row = f"| {name} | {base} | {1e3 * np.median(times[name]):.3g} | {np.median(times[name] / times[base]):.2f}× |"
        if isinstance(cases[name], Case) and isinstance(cases[base], Case):
            row += f" {cases[name].compile_time / cases[base].compile_time:.1f}× |"
            memory = cases[name].peak_memory
            row += f" {memory / cases[base].peak_memory:.2f}× ({memory / 2**20:,.0f} MiB) |"
        print(row, flush=True)
    return [np.median(times[name] / times[base]) for name, base in pairs]


def main(description, *sections):
    """Run the functions that the command line names."""
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(by_name)}; by default all")
    parser.add_argument("--no-pin", action="store_true", help="use every core, as for a GPU")
    args = parser.parse_args()
    if not args.no_pin:
        pin_to_one_core()
    print(hardware())
    for name in args.sections or by_name:
        by_name[name]()
