"""Check the table in docs/methods.md, by training one small problem in Cooper and in alx.

A row holds if x and λ agree at each of 40 steps. The rows that the page calls different must differ.
Run from the repository's root, with the `cooper` extra: python -m benchmarks.against_cooper
"""

import copy
import functools
import sys

import cooper
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from cooper import formulations, optim
from cooper import penalty_coefficients as coefficients
from flax import serialization

import alx
from alx import methods

STEPS, RATE, START, TOLERANCE = 40, 0.1, [2.0, -1.0, 0.5], 1e-4
BOUND = 0.5
DUAL_SGD = functools.partial(torch.optim.SGD, lr=0.3)


def loss_of(x):
    return ((x - 1) ** 2).sum() / 2


def smooth(x):
    """Three values that start above, below and on their bound, and cross it on the way."""
    return x + 0.1 * (x - 0.5) ** 2


def hard(x):
    return 2 * x - 0.25


def rows_at(step):
    return np.array([[0, 1], [2, 0], [1, 2]])[step % 3]


class Problem(cooper.ConstrainedMinimizationProblem):
    def __init__(self, kind, formulation, indexed, strict, size):
        super().__init__()
        multiplier = cooper.multipliers.IndexedMultiplier if indexed else cooper.multipliers.DenseMultiplier
        coefficient = coefficients.DensePenaltyCoefficient(torch.ones(size))
        self.kind, self.indexed, self.strict = kind, indexed, strict
        self.constraint = cooper.Constraint(
            constraint_type=cooper.ConstraintType.EQUALITY if kind == "equal_to" else cooper.ConstraintType.INEQUALITY,
            formulation_type=formulation,
            multiplier=multiplier(num_constraints=size) if formulation.expects_multiplier else None,
            penalty_coefficient=coefficient if formulation.expects_penalty_coefficient else None,
        )

    def violation(self, g):
        if self.kind == "between":
            return torch.cat([-BOUND - g, g - BOUND])
        return BOUND - g if self.kind == "at_least" else g - BOUND

    def compute_cmp_state(self, x, step, **flags):
        rows = torch.tensor(rows_at(step)) if self.indexed else slice(None)
        state = cooper.ConstraintState(
            violation=self.violation(smooth(x))[rows],
            strict_violation=self.violation(hard(x)) if self.strict else None,
            constraint_features=rows if self.indexed else None,
            **flags,
        )
        return cooper.CMPState(loss=loss_of(x), observed_constraints={self.constraint: state})

    def multiplier(self):
        found = self.constraint.multiplier
        weight = np.zeros(3) if found is None else found.weight.detach().numpy().ravel()
        return weight[3:] - weight[:3] if self.kind == "between" else weight.copy()


def in_cooper(
    kind="at_most",
    *,
    formulation=formulations.Lagrangian,
    primal=torch.optim.SGD,
    dual=DUAL_SGD,
    scheme=optim.SimultaneousOptimizer,
    updater=None,
    indexed=False,
    strict=False,
    flags=lambda step: {},
    resume_at=None,
):
    """x and λ after each step."""
    x, path = torch.nn.Parameter(torch.tensor(START)), []

    def build():
        problem = Problem(kind, formulation, indexed, strict, 6 if kind == "between" else 3)
        if not formulation.expects_multiplier:
            return problem, optim.UnconstrainedOptimizer(problem, primal([x], lr=RATE))
        return problem, scheme(problem, primal([x], lr=RATE), dual(problem.dual_parameters(), maximize=True))

    problem, optimizer = build()
    for step in range(STEPS):
        if step == resume_at:
            saved = copy.deepcopy((problem.state_dict(), optimizer.state_dict()))
            problem, optimizer = build()
            problem.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        rolled = optimizer.roll(compute_cmp_state_kwargs={"x": x, "step": step, **flags(step)})
        if updater is not None:
            updater.step(rolled.cmp_state.observed_constraints)
        path.append([x.detach().numpy().copy(), problem.multiplier()])
    return np.array(path)


def gradient_at(x, dual, measure):
    def objective(x):
        penalty, violation = alx.penalty(dual, measure(x))
        return loss_of(x) + penalty, violation

    return jax.grad(objective, has_aux=True)(x)


def observed(dual, value):
    return alx.observe(dual, alx.penalty(dual, value)[1])[0]


def descend(tx, x, opt_state, gradient):
    update, opt_state = tx.update(gradient, opt_state)
    return x + update, opt_state


def simultaneous(tx, x, opt_state, dual, measure, step):
    gradient, violation = gradient_at(x, dual, measure)
    return *descend(tx, x, opt_state, gradient), alx.observe(dual, violation)[0]


def in_one_call(tx, x, opt_state, dual, measure, step):
    _, gradient, dual = alx.value_and_grad(lambda x: (loss_of(x), measure(x)))(x, dual)
    return *descend(tx, x, opt_state, gradient), dual


def dual_first(tx, x, opt_state, dual, measure, step):
    dual = observed(dual, measure(x))
    return *descend(tx, x, opt_state, gradient_at(x, dual, measure)[0]), dual


def primal_first(tx, x, opt_state, dual, measure, step):
    x, opt_state = descend(tx, x, opt_state, gradient_at(x, dual, measure)[0])
    return x, opt_state, observed(dual, measure(x))


def extragradient(tx, x, opt_state, dual, measure, step):
    gradient, violation = gradient_at(x, dual, measure)
    (x_ahead, opt_state), (ahead, _) = descend(tx, x, opt_state, gradient), alx.observe(dual, violation)
    gradient, violation = gradient_at(x_ahead, ahead, measure)
    return *descend(tx, x, opt_state, gradient), alx.observe(ahead.replace(multiplier=dual.multiplier), violation)[0]


def smooth_in_the_penalty(tx, x, opt_state, dual, measure, step):
    return *descend(tx, x, opt_state, gradient_at(x, dual, smooth)[0]), observed(dual, hard(x))


def by_turns(tx, x, opt_state, dual, measure, step):
    """Even steps use the penalty and observe nothing, and odd steps do the reverse."""
    if step % 2 == 0:
        return *descend(tx, x, opt_state, gradient_at(x, dual, measure)[0]), dual
    return *descend(tx, x, opt_state, jax.grad(loss_of)(x)), observed(dual, measure(x))


ASCENT, SGD = methods.lagrangian(optax.sgd(0.3)), optax.sgd(RATE)


def in_alx(
    kind="at_most", *, method=ASCENT, tx=SGD, scheme=simultaneous, measure=smooth, indexed=False, resume_at=None
):
    bounds = (-BOUND, BOUND) if kind == "between" else (BOUND,)
    fresh = getattr(alx, kind)(*bounds, shape=3, method=method)

    @functools.partial(jax.jit, static_argnums=2)
    def roll(state, rows, step):
        on_rows = lambda x: alx.Measurement(measure(x)[rows], index=rows)  # noqa: E731
        return scheme(tx, *state, on_rows if indexed else measure, step)

    state, path = (jnp.array(START), tx.init(jnp.array(START)), fresh), []
    for step in range(STEPS):
        if step == resume_at:
            state = (*state[:2], serialization.from_bytes(fresh, serialization.to_bytes(state[2])))
        state = roll(state, rows_at(step), step % 2 if scheme is by_turns else 0)
        path.append([state[0], state[2].multiplier])
    return np.array(path)


def with_surrogate(x):
    return alx.Measurement(hard(x), surrogate=smooth(x))


def nupi(**options):
    return {"dual": functools.partial(optim.nuPI, lr=0.5, Kp=4.0, Ki=0.6, **options)}


def grown(**options):
    return {"method": methods.phr(1.0, 0.3, **{"shrinkage": None, "reset_growth": True} | options)}


def torch_optimizer(name, **options):
    return {"dual": functools.partial(getattr(torch.optim, name), **options)}


AUGMENTED = {"formulation": formulations.AugmentedLagrangian}
PHR = {"method": methods.phr(1.0, 0.3)}
MULTIPLIED = AUGMENTED | {"updater": coefficients.MultiplicativePenaltyCoefficientUpdater(1.1)}
EXTRA = {"scheme": optim.ExtrapolationConstrainedOptimizer}
MOMENTUM = torch_optimizer("SGD", lr=0.1, momentum=0.5), {"method": methods.lagrangian(optax.sgd(0.1, 0.5))}

# name -> (arguments of in_cooper, arguments of in_alx)
SAME = {
    **{kind: ({"kind": kind}, {"kind": kind}) for kind in ("at_most", "at_least", "equal_to", "between")},
    "SimultaneousOptimizer, by value_and_grad": ({}, {"scheme": in_one_call}),
    "strict_violation": ({"strict": True}, {"measure": with_surrogate}),
    "IndexedMultiplier": ({"indexed": True}, {"indexed": True}),
    "contributes_to_primal_update, contributes_to_dual_update": (
        {"flags": lambda i: {"contributes_to_primal_update": i % 2 == 0, "contributes_to_dual_update": i % 2 == 1}},
        {"scheme": by_turns},
    ),
    "dual SGD with momentum": MOMENTUM,
    "dual Adam": (torch_optimizer("Adam", lr=0.1), {"method": methods.lagrangian(optax.adam(0.1))}),
    "nuPI": (nupi(ema_nu=0.3), {"method": methods.nu_pi(2.0, 0.3, smoothing=0.3)}),
    "nuPI, ZEROS, weight decay": (
        nupi(init_type=optim.nuPIInitType.ZEROS, weight_decay=0.1),
        {"method": methods.nu_pi(2.0, 0.3, start="zeros", weight_decay=0.05)},
    ),
    "nuPI, indexed": (
        nupi() | {"indexed": True},
        {"method": methods.nu_pi(2.0, 0.3, start="sparse_sgd"), "indexed": True},
    ),
    "AugmentedLagrangian": (AUGMENTED, PHR),
    "AugmentedLagrangian, equality": (AUGMENTED | {"kind": "equal_to"}, PHR | {"kind": "equal_to"}),
    "AugmentedLagrangian, strict_violation": (AUGMENTED | {"strict": True}, PHR | {"scheme": smooth_in_the_penalty}),
    "QuadraticPenalty": ({"formulation": formulations.QuadraticPenalty}, {"method": methods.phr(1.0, 0)}),
    "MultiplicativePenaltyCoefficientUpdater": (MULTIPLIED, grown(growth=1.1)),
    "the same, equality": (MULTIPLIED | {"kind": "equal_to"}, grown(growth=1.1) | {"kind": "equal_to"}),
    "AdditivePenaltyCoefficientUpdater, has_restart=False": (
        AUGMENTED | {"updater": coefficients.AdditivePenaltyCoefficientUpdater(0.2, has_restart=False)},
        grown(growth=lambda rho: rho + 0.2, reset_growth=False),
    ),
    "AlternatingDualPrimalOptimizer": ({"scheme": optim.AlternatingDualPrimalOptimizer}, {"scheme": dual_first}),
    "AlternatingPrimalDualOptimizer": ({"scheme": optim.AlternatingPrimalDualOptimizer}, {"scheme": primal_first}),
    "ExtraSGD": (
        EXTRA | {"primal": optim.ExtraSGD, "dual": functools.partial(optim.ExtraSGD, lr=0.3)},
        {"scheme": extragradient},
    ),
    "ExtraAdam": (
        EXTRA | {"primal": optim.ExtraAdam, "dual": functools.partial(optim.ExtraAdam, lr=0.1)},
        {"scheme": extragradient, "tx": optax.adam(RATE), "method": methods.lagrangian(optax.adam(0.1))},
    ),
    "state_dict": tuple(arguments | {"resume_at": 10} for arguments in MOMENTUM),
}
DIFFERENT = {
    "nuPI against pid": (nupi(), {"method": methods.pid(2.0, 0.3)}),
    "growth against phr's default rule": (MULTIPLIED, {"method": methods.phr(1.0, 0.3, growth=1.1)}),
    "AugmentedLagrangian, strict_violation against a Measurement": (
        AUGMENTED | {"strict": True},
        PHR | {"measure": with_surrogate},
    ),
    "IndexedMultiplier with momentum": tuple(arguments | {"indexed": True} for arguments in MOMENTUM),
}


def main():
    wrong = 0
    for should_agree, rows in ((True, SAME), (False, DIFFERENT)):
        for name, (theirs, ours) in rows.items():
            gap = abs(in_cooper(**theirs) - in_alx(**ours)).max()
            holds = gap < TOLERANCE if should_agree else gap > 100 * TOLERANCE
            wrong += not holds
            print(f"{'ok' if holds else 'WRONG':5} {'same' if should_agree else 'different':9} {gap:8.1e}  {name}")
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
