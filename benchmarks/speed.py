"""What a constraint costs per step, in compile time and in memory. It needs Linux, to pin a core.

Run from the repository's root: python -m benchmarks.speed [section ...]
"""

import dataclasses
import importlib.util

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import alx
from alx.multipliers.gradients import is_reading_due
from benchmarks import timing
from benchmarks.timing import Case, compare

ADAM = optax.adam(1e-4)
NAMES = [f"output {i:02}" for i in range(64)]  # Sorted, as a dict will be, they are in the order of the array.


class MLP(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(self.width)(nn.relu(nn.Dense(self.width)(x))))
        return nn.Dense(64, name="head")(x)


class Transformer(nn.Module):
    width: int
    depth: int

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(self.width)(x)
        for _ in range(self.depth):
            x += nn.MultiHeadAttention(self.width // 64)(nn.LayerNorm()(x))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(64, name="head")(nn.LayerNorm()(x))


def at_step(dual, steps):
    return dataclasses.replace(dual, clock=dual.clock._replace(steps=steps))


class Job:
    """Regression, with each output's mean square as a value to constrain. Cases share nothing but data."""

    def __init__(self, model, shape):
        random = np.random.default_rng(0)
        self.model, self.batch = model, (random.normal(size=shape), random.normal(size=(*shape[:-1], 64)))
        self.params = jax.jit(model.init)(jax.random.key(0), self.batch[0])["params"]
        self.size = optax.tree.size(self.params)

    def measure(self, params, batch):
        out = self.model.apply({"params": params}, batch[0])
        return jnp.mean((out - batch[1]) ** 2), jnp.mean(out.reshape(-1, 64) ** 2, 0)

    def case(self, duals=None, penalty=None, observe=None, tx=ADAM):
        def step(state, batch):
            params, opt_state, duals = state

            def objective(params):
                loss, values = self.measure(params, batch)
                term, violation = penalty(duals, values) if penalty else (0, None)
                return loss + term, (loss, violation)

            grads, (loss, violation) = jax.grad(objective, has_aux=True)(params)
            updates, opt_state = tx.update(grads, opt_state, params)
            return (
                optax.apply_updates(params, updates),
                opt_state,
                observe and observe(duals, violation, loss),
            )

        return Case(step, (self.params, tx.init(self.params), duals), self.batch)

    def by_hand(self):
        return self.case(
            jnp.zeros(()),
            lambda multiplier, values: (multiplier * (values.mean() - 0.05), values.mean() - 0.05),
            lambda multiplier, violation, _: jnp.maximum(multiplier + 0.01 * violation, 0),
        )

    def with_alx(self, duals, select):
        return self.case(
            duals,
            lambda duals, values: alx.penalty(duals, select(values)),
            lambda duals, violation, loss: alx.observe(duals, violation, loss=loss, update_examples=1)[0],
        )

    def in_one_call(self, steps):
        """`value_and_grad` as it runs after this many steps, which decides whether it reads the gradients."""

        def terms(params, batch):
            loss, values = self.measure(params, batch)
            return loss, values.mean()

        def step(state, batch):
            params, opt_state, dual = state
            _, grads, after = alx.value_and_grad(terms)(params, dual, batch)
            updates, opt_state = ADAM.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state, at_step(after, dual.clock.steps)

        dual = at_step(alx.at_most(0.05), jnp.int32(steps))
        return Case(step, (self.params, ADAM.init(self.params), dual), self.batch)

    def carrying(self):
        """The hand-written multiplier beside a state of alx that the step never reads. Only its dispatch is paid."""
        return self.case(
            (jnp.zeros(()), alx.at_most(0.05)),
            lambda duals, values: (duals[0] * (values.mean() - 0.05), values.mean() - 0.05),
            lambda duals, violation, _: (jnp.maximum(duals[0] + 0.01 * violation, 0), duals[1]),
        )

    def method(self, name):
        return self.with_alx(alx.at_most(0.05, method=getattr(alx.methods, name)()), jnp.mean)

    def array(self, count=64):
        return self.with_alx(alx.at_most(0.05, shape=count), lambda values: jnp.resize(values, count))

    def named(self):
        duals = {name: alx.at_most(0.05) for name in NAMES}
        return self.with_alx(duals, lambda values: dict(zip(NAMES, jnp.unstack(values), strict=True)))

    def idle(self):
        """What dispatch alone costs: 64 plain arrays go into the unconstrained step, and come out shifted."""
        arrays = {name: jnp.zeros(64) for name in NAMES}
        return self.case(arrays, observe=lambda arrays, _, loss: jax.tree.map(lambda x: x + loss, arrays))


def compare_all(title, job, steps, rounds, methods):
    job.by_hand()  # The first compilation pays for starting the compiler.
    due = is_reading_due(jnp.arange(3000))
    cases = {"hand-written multiplier": job.by_hand(), "control": job.by_hand(), "unused state": job.carrying()}
    cases |= {name: job.method(name) for name in methods}
    cases["value_and_grad"] = job.in_one_call(int(np.argmin(due)))
    cases["value_and_grad, reading"] = job.in_one_call(0)
    pairs = [(name, "hand-written multiplier") for name in list(cases)[1:]]
    *_, plain, reading = compare(f"{title}, {job.size:,} parameters", cases, pairs, steps, rounds)
    count = int(due.sum())
    print(f"value_and_grad over 3,000 steps, {count} with a reading: {plain + (reading - plain) * count / 3000:.3f}×")


def small():
    compare_all("MLP, batch 256", Job(MLP(160), (256, 96)), 50, 60, ("auto", "rectified", "phr", "lagrangian", "pid"))


def scanned():
    """The small step, 50 times in one call, so that dispatch no longer counts. Each step has its own batch."""
    job = Job(MLP(160), (256, 96))

    def in_scan(case):
        batches = jax.tree.map(lambda x: jnp.stack([jnp.roll(x, i, 1) for i in range(50)]), case.batch)
        return Case(
            lambda state, xs: jax.lax.scan(lambda s, x: (case.step(s, x), None), state, xs)[0], case.state, batches
        )

    cases = {"hand-written multiplier": job.by_hand(), "auto": job.method("auto")}
    cases["value_and_grad"] = job.in_one_call(int(np.argmin(is_reading_due(jnp.arange(3000)))))
    pairs = [(name, "hand-written multiplier") for name in list(cases)[1:]]
    compare("MLP, 50 steps in a scan", {name: in_scan(case) for name, case in cases.items()}, pairs, 1, 60)


def compilation():
    """A step so small that the constraint is nearly all of it. JAX's caches are emptied before each one."""
    job = Job(MLP(8), (16, 4))
    makers = {"hand-written multiplier": job.by_hand, "value_and_grad": lambda: job.in_one_call(0)}
    makers |= {name: lambda name=name: job.method(name) for name in ("auto", "pid")}
    times = {name: [] for name in makers}
    for _ in range(3):
        for name, make in makers.items():
            jax.clear_caches()
            times[name].append(make().compile_time)
    print("\nTracing and compiling a tiny step\n| Case | Seconds | Against a hand-written multiplier |")
    for name, seconds in times.items():
        print(f"| {name} | {min(seconds):.2f} | {min(seconds) / min(times['hand-written multiplier']):.1f}× |")


def named():
    job = Job(MLP(160), (256, 96))
    job.by_hand()
    cases = {"array of 64": job.array(), "64 named": job.named(), "64 plain arrays, with no constraint": job.idle()}
    compare("64 constraints on the MLP", cases, [(name, "array of 64") for name in list(cases)[1:]], 30, 40)


def large():
    on_cpu = jax.default_backend() == "cpu"
    model, shape = (Transformer(512, 8), (4, 128, 64)) if on_cpu else (Transformer(1024, 12), (32, 512, 64))
    compare_all(f"Transformer, {shape[0]} × {shape[1]} tokens", Job(model, shape), 1 if on_cpu else 2, 9, ["auto"])


def growth():
    job, wider = Job(MLP(160), (256, 96)), Job(MLP(640), (256, 96))
    cases = {"640 constraints": job.array(640), "64 constraints": job.array(64)}
    pairs = [("640 constraints", "64 constraints")]
    for name, make in {
        "unconstrained": Job.case,
        "auto": lambda j: j.method("auto"),
    }.items():
        cases |= {f"{name}, {j.size:,} parameters": make(j) for j in (wider, job)}
        pairs.append(tuple(cases)[-2:])
    compare("Ten times the constraints, and ten times the parameters", cases, pairs, 20, 30)


def indexed():
    def step(state, values):
        dual, key = state
        key, draw = jax.random.split(key)
        measured = alx.Measurement(values, index=jax.random.randint(draw, (1024,), 0, dual.shape[0]))
        gradient, violation = jax.grad(lambda v: alx.penalty(dual, measured.replace(value=v)), has_aux=True)(values)
        return alx.observe(dual, violation, loss=gradient.sum())[0], key

    values = np.random.default_rng(0).normal(size=1024)
    cases = {f"{n:,} rows": Case(step, (alx.at_most(0.0, shape=n), jax.random.key(0)), values) for n in (10**7, 10**4)}
    compare("One multiplier per example, 1,024 fresh rows a step, and no model", cases, [tuple(cases)], 50, 30)


def cooper():
    if importlib.util.find_spec("cooper") is None:
        print('\nCooper is not installed: pip install ".[benchmarks,cooper]"')
        return
    from benchmarks import adult_in_cooper

    adult_in_cooper.compare()


if __name__ == "__main__":
    timing.main(__doc__, small, scanned, compilation, named, large, growth, indexed, cooper)
