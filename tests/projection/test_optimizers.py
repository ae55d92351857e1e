"""`projected` around every Optax optimizer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests import optimizers
from tests.helpers import close, descend, toward

REFUSED = {
    "lbfgs": "line search",
    "backtracking": "line search",
    "dpsgd": "differentially private",
    "dadapt_adamw": "D-Adaptation",
    "sam": "SAM",
    "opaque sam": "SAM",
    "lookahead": "lookahead",
    "schedule_free": "schedule-free",
    "schedule_free_adamw": "schedule-free",
    "schedule_free_sgd": "schedule-free",
}
# A matrix, since some optimizers treat vectors as Adam does. The answer is the target on a plane, scaled to the ball.
TARGET = np.float32([[3.0, 1.0], [-0.5, 2.0]])
NORMAL = np.float32([[1.0, 2.0], [0.5, -1.0]]) / 2.5
ON_PLANE = TARGET - np.sum(TARGET * NORMAL) * NORMAL
START, ANSWER = np.float32([[0.1, -0.2], [0.3, 0.1]]), ON_PLANE / np.linalg.norm(ON_PLANE)


def projected(optimizer):
    return alx.projected(optimizer, lambda w: jnp.sum(w * NORMAL), inequality=lambda w: jnp.sum(w**2) - 1)


def test_the_list_is_whole():
    assert not optimizers.missing()


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name(name):
    with pytest.raises(ValueError, match=REFUSED[name]):
        projected(optax.chain(optax.clip(1.0), optimizers.OPTIMIZERS[name]())).init(jnp.ones((2, 2)))


@pytest.mark.slow
def test_every_other_optimizer_reaches_the_answer():
    """Compiling the solver is most of the cost, so one program switches between the optimizers."""
    names, loss = [name for name in optimizers.OPTIMIZERS if name not in REFUSED], toward(TARGET)
    built = {name: optax.with_extra_args_support(optimizers.OPTIMIZERS[name]()) for name in names}

    def update(grads, states, params, *, index):
        def branch(name):
            updates, state = built[name].update(
                grads, states[name], params, **optimizers.extra_args(name, loss, params)
            )
            return updates, states | {name: state}

        return jax.lax.switch(index, [lambda name=name: branch(name) for name in names])

    tx = projected(optax.GradientTransformationExtraArgs(lambda w: {n: built[n].init(w) for n in names}, update))

    @jax.jit
    def train(index):
        chosen = optax.GradientTransformation(tx.init, lambda *args: tx.update(*args, index=index))
        path, state = descend(chosen, loss, START, optimizers.STEPS)
        return path[-1], state.replace(inner_state=None)

    failures = {}
    for index, name in enumerate(names):
        end, state = train(index)
        error, report = abs(end - ANSWER).max(), alx.report(state)
        if not (error < 2e-3 and report.feasible and not report.findings):
            failures[name] = float(error), report.feasible, report.findings
    assert not failures


def test_opaque_sam_is_refused_with_equalities_too():
    with pytest.raises(ValueError, match="SAM"):
        alx.projected(optimizers.OPTIMIZERS["opaque sam"](), jnp.sum).init(jnp.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sam", "dadapt_adamw"])
def test_some_that_an_inequality_refuses_take_an_equality(name):
    tx = alx.projected(optimizers.OPTIMIZERS[name](), lambda w: [jnp.sum(w * NORMAL), jnp.sum(w**2) - 1])
    close(descend(tx, toward(TARGET), START, 2 * optimizers.STEPS)[0][-1], ANSWER, 2e-3)


@pytest.mark.slow
def test_sam_outside_reaches_the_answer():
    loss, adversary = toward(TARGET), optax.sgd(1e-4)
    sam = optax.contrib.sam(projected(optimizers.OPTIMIZERS["adam"]()), adversary, opaque_mode=True)
    extra = optimizers.extra_args("opaque sam", loss, START)
    tx = optax.GradientTransformation(sam.init, lambda *args: sam.update(*args, **extra))
    close(descend(tx, loss, START, optimizers.STEPS)[0][-1], ANSWER, 2e-3)


@pytest.mark.parametrize("decay", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_optimizer_runs_once_a_step(decay):
    inner, traces, runs = optax.adamw(0.05, weight_decay=0.01) if decay else optax.adam(0.05), [], []

    def update(*args):
        traces.append(1)
        jax.debug.callback(lambda: runs.append(1))
        return inner.update(*args)

    noise = np.random.default_rng(0).normal(size=(200, 20))
    tx = alx.projected(optax.GradientTransformation(inner.init, update), inequality=lambda w: w @ w - 1)

    def step(carry, noise):
        update, state = tx.update(carry[0] - 3 + noise, carry[1], carry[0])
        return (carry[0] + update, state), None

    (end, _), _ = jax.lax.scan(step, (jnp.zeros(20), tx.init(jnp.zeros(20))), noise)
    close(end @ end, 1, 1e-4)
    jax.effects_barrier()
    assert (len(traces), len(runs)) == (1, 200)


@pytest.mark.parametrize("convert", [lambda tx: tx, optax.MultiSteps.gradient_transformation], ids=["object", "tuple"])
def test_extra_arguments_reach_the_optimizer_inside_multi_steps(convert):
    def update(grads, state, params, *, rate=0.0, **_):
        return -rate * grads, state

    inner = optax.GradientTransformationExtraArgs(optax.identity().init, update)
    tx, w = alx.projected(convert(optax.MultiSteps(inner, 1)), jnp.sum), jnp.zeros(2)
    close(tx.update(jnp.array([1.0, -1.0]), tx.init(w), w, rate=0.5)[0], [-0.5, 0.5])


def test_an_update_that_is_not_finite_keeps_the_old_state():
    def spoil(grads, state, params, *, factors):
        return jax.tree.map(jnp.multiply, grads, factors), state

    inner = optax.chain(optax.GradientTransformationExtraArgs(optax.identity().init, spoil), optax.adam(0.1))
    tx, params = alx.projected(inner, lambda p: p[0].sum()), (jnp.zeros(2), jnp.zeros(()))
    step = jax.jit(lambda state, factors: tx.update((jnp.array([1.0, -1.0]), 1.0), state, params, factors=factors))
    _, before = step(tx.init(params), (1.0, 1.0))
    for factors in (np.nan, 1.0), (1.0, np.nan):  # In a leaf that the constraint reads, and in one that it does not.
        update, after = step(before, factors)
        chex.assert_trees_all_equal((update, after), (params, before.replace(skipped=1)))
