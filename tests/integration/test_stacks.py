"""alx inside the libraries that people train with."""

import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import alx
from tests.helpers import close, descend, toward

# One linear unit is fitted to 3·x₀ + 4·x₁ + 2, with |w| = 1 by projection and bias ≤ 1 by a multiplier.
X = jnp.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
Y = X @ jnp.array([3.0, 4]) + 2
STEPS = 1000


def loss_of(out):
    return jnp.mean((out.ravel() - Y) ** 2) / 2


def check(weights, bias, dual):
    close(np.hstack([np.ravel(weights), bias, dual.multiplier]), [0.6, 0.8, 1, 1], 1e-3)


def test_linen_train_state():
    class State(TrainState):
        dual: alx.DualState

    model = nn.Dense(1)
    tx = alx.projected(optax.sgd(0.05), lambda p: jnp.sum(p["params"]["kernel"] ** 2) - 1)
    state = State.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=tx, dual=alx.at_most(1))

    def step(state, _):
        def objective(params):
            out = state.apply_fn(params, X)
            penalty, violation = alx.penalty(state.dual, out.mean())
            return loss_of(out) + penalty, violation

        grads, violation = jax.grad(objective, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, dual=alx.observe(state.dual, violation)[0]), None

    state, _ = jax.lax.scan(step, state, length=STEPS)
    check(state.params["params"]["kernel"], state.params["params"]["bias"], state.dual)
    assert set(alx.report(state).constraints) == {"projection", "dual"}


needs_nnx = pytest.mark.skipif(jax.__version__ == "0.12.2", reason="flax.nnx does not import on JAX 0.12.2")


def nnx_model():
    """The linear unit, and beside it a branch that changes the model's state on every call."""
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(2, 1, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(2, momentum=0.9, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.linear(x), self.dropout(self.norm(x + 5))

    return Model(nnx.Rngs(0))


def train_nnx(step, model, optimizer, dual=None):
    from flax import nnx

    draws = model.dropout.rngs.count[...]
    _, _, dual = nnx.fori_loop(0, STEPS, lambda _, carry: step(*carry), (model, optimizer, dual))
    close(model.norm.mean[...], [5, 5], 1e-4)
    assert model.dropout.rngs.count[...] == draws + STEPS
    opt_state = jax.tree.map(lambda v: v[...], optimizer.opt_state, is_leaf=lambda v: isinstance(v, nnx.Variable))
    return opt_state, dual


@needs_nnx
@pytest.mark.slow
def test_nnx_with_dropout_and_batch_norm():
    from flax import nnx

    def step(model, optimizer, dual):
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        def terms(params):
            copy = nnx.merge(graph, params, rest, copy=True)
            out, branch = copy(X)
            return loss_of(out) + jnp.mean(branch**2), out.mean(), nnx.state(copy, nnx.Not(nnx.Param))

        (_, new_rest), grads, dual = alx.value_and_grad(terms, has_aux=True)(params, dual)
        nnx.update(model, new_rest)
        optimizer.update(model, grads)
        return model, optimizer, dual

    model, tx = nnx_model(), alx.projected(optax.sgd(0.05), lambda p: jnp.sum(p["linear"]["kernel"][...] ** 2) - 1)
    opt_state, dual = train_nnx(step, model, nnx.Optimizer(model, tx, wrt=nnx.Param), alx.at_most(1))
    check(model.linear.kernel[...], model.linear.bias[...], dual)
    assert alx.report((opt_state, dual)).feasible


@needs_nnx
@pytest.mark.slow
def test_nnx_optimizer_passes_the_rest_of_the_model_to_constrained():
    from flax import nnx

    model = nnx_model()
    graph = nnx.graphdef(model)
    inner = alx.projected(optax.sgd(0.05), lambda p, rest: jnp.sum(p["linear"]["kernel"][...] ** 2) - 1)
    tx = alx.constrained(inner, lambda p, rest: nnx.merge(graph, p, rest, copy=True)(X)[0].mean(), alx.at_most(1))

    def step(model, optimizer, _):
        loss, grads = nnx.value_and_grad(lambda model: loss_of(model(X)[0]))(model)
        optimizer.update(model, grads, constraint_args=(nnx.state(model, nnx.Not(nnx.Param)),), value=loss)
        return model, optimizer, None

    opt_state, _ = train_nnx(step, model, nnx.Optimizer(model, tx, wrt=nnx.Param))
    check(model.linear.kernel[...], model.linear.bias[...], opt_state.duals)
    assert alx.report(opt_state).feasible


def nnx_classifier():
    """Inputs with a mean of 10, which the model classifies only if BatchNorm has learnt that mean."""
    from flax import nnx

    rngs, x = nnx.Rngs(0), np.random.default_rng(0).normal(10, 1, (256, 2)).astype(np.float32)
    layers = nnx.BatchNorm(2, momentum=0.9, rngs=rngs), nnx.Linear(2, 16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Linear(16, 1, rngs=rngs)), (x, x[:, 0] > 10.3)


def classifier_terms(model, batch, **options):
    logits = model(batch[0], **options)[:, 0]
    return optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean(), jax.nn.sigmoid(logits).mean()


@needs_nnx
def test_value_and_grad_replaces_that_of_nnx():
    from flax import nnx

    @nnx.jit
    def by_nnx(model, optimizer, dual, rngs):
        optimizer.update(model, nnx.grad(lambda m, rngs: classifier_terms(m, data, rngs=rngs)[0])(model, rngs))

    @nnx.jit
    def by_alx(model, optimizer, dual, rngs):
        _, grads, dual = alx.value_and_grad(classifier_terms)(model, dual, data, rngs=rngs)
        optimizer.update(model, grads)
        return dual

    ends = []
    for step in (by_nnx, by_alx):
        (model, data), rngs, dual = nnx_classifier(), nnx.Rngs(1), alx.at_most(2.0)  # The bound cannot bind.
        optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
        for _ in range(100):
            dual = step(model, optimizer, dual, rngs)
        assert rngs.default.count[...] == 100
        ends.append(jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey))))
    close(*ends, 1e-4)
    model.eval()
    assert np.mean((model(data[0])[:, 0] > 0) == data[1]) >= 0.98


@needs_nnx
def test_nnx_objects_that_share_a_variable_are_refused():
    from flax import nnx

    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="one nnx.Module"):
        alx.value_and_grad(lambda models: (0.0, 0.0))([nnx.Sequential(layer), layer], alx.at_most(1.0))


@needs_nnx
@pytest.mark.slow
def test_nnx_model_is_judged_in_inference_mode_and_finish_moves_only_its_parameters():
    from flax import nnx

    given, data = nnx_classifier()
    with jax.default_device(jax.devices()[0]):
        result = alx.fit(classifier_terms, given, alx.at_most(0.9), optax.sgd(0.5), 100, data, batch_size=64)
    assert not given.layers[0].mean[...].any() and result.params.layers[2].rngs.count[...] == 100
    model, report = alx.finish(result.params, classifier_terms, alx.at_most(0.3), batches=[data])
    assert report.feasible and report.restoration.moved and not model.layers[2].deterministic
    close(*(nnx.state(one, nnx.Any(nnx.BatchStat, nnx.RngCount)) for one in (model, result.params)), 0)
    for one, verdict in ((result.params, result.report), (model, report)):
        one.eval()
        close(classifier_terms(one, data)[1], verdict.constraints["constraint"].value, 1e-5)
    assert np.mean((result.params(data[0])[:, 0] > 0) == data[1]) >= 0.95


@pytest.mark.parametrize("filtered", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fit_and_finish_move_only_the_float_arrays_of_an_equinox_model(filtered):
    class Net(eqx.Module):
        mlp: eqx.nn.MLP
        dropout: eqx.nn.Dropout
        columns: jax.Array

        def __call__(self, row, key):
            return self.mlp(row[self.columns]), self.dropout(row, key=key)

    model = Net(eqx.nn.MLP(2, 1, 1, depth=0, key=jax.random.key(0)), eqx.nn.Dropout(0.5), jnp.array([1, 0]))
    model, rest = eqx.partition(model, eqx.is_inexact_array if filtered else lambda _: True)

    def terms(model, x, key):
        out, dropped = jax.vmap(eqx.combine(model, rest), (0, None))(x, key)
        return loss_of(out) + jnp.mean((dropped - x) ** 2), out.mean()  # The second term is 0 without dropout.

    dual = alx.at_most(1.0, method=alx.methods.lagrangian(optax.sgd(0.001)))  # This is too slow to reach the bound.
    with jax.default_device(jax.devices()[0]):
        result = alx.fit(terms, model, dual, optax.sgd(0.2), 100, X)
    linear = result.params.mlp.layers[0]
    close(np.hstack([linear.weight[0], linear.bias]), [4, 3, 1], 0.01)
    assert result.report.feasible and result.history["constraint/value"][-1] > 1.5
    if not filtered:  # In a filtered model, alx cannot see the dropout's switch.
        assert result.params.dropout == eqx.nn.Dropout(0.5) and result.params.columns.tolist() == [1, 0]
        close(result.loss, 0.5, 0.01)


@pytest.mark.slow
def test_importing_alx_imports_no_model_library():
    code = "import sys, alx; sys.exit(bool({'flax.nnx', 'equinox', 'pandas'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_equinox_with_none_leaves_and_an_integer_buffer():
    class Net(eqx.Module):
        mlp: eqx.nn.MLP
        columns: jax.Array

        def __call__(self, row):
            return self.mlp(row[self.columns])

    model = Net(eqx.nn.MLP(2, 1, 1, depth=0, key=jax.random.key(0)), jnp.array([1, 0]))
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    assert params.mlp.activation is None and params.columns is None
    tx = alx.projected(optax.sgd(0.05), lambda p: jnp.sum(p.mlp.layers[0].weight ** 2) - 1)

    def terms(params):
        out = jax.vmap(eqx.combine(params, rest))(X)
        return loss_of(out), out.mean()

    def step(carry, _):
        params, opt_state, dual = carry
        _, grads, dual = alx.value_and_grad(terms)(params, dual)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (eqx.apply_updates(params, updates), opt_state, dual), None

    (params, _, dual), _ = jax.lax.scan(step, (params, tx.init(params), alx.at_most(1)), length=STEPS)
    check(params.mlp.layers[0].weight[0, ::-1], params.mlp.layers[0].bias, dual)


def test_with_multisteps_a_wrapper_sees_the_last_micro_batch():
    dual = alx.at_most(0.0, method=alx.methods.lagrangian(optax.sgd(1.0)))
    inner = alx.projected(optax.sgd(0.1), lambda x, batch: x[0] - batch)
    tx = optax.MultiSteps(alx.constrained(inner, lambda x, batch: x[1] + batch, dual), 3)
    x = jnp.zeros(2)
    state, update = tx.init(x), jax.jit(tx.update)
    for batch in (1.0, 2.0, 6.0):
        step, state = update(jnp.zeros(2), state, x, constraint_args=(batch,))
    close((step[0], state.inner_opt_state.duals.multiplier), (6, 6))
    assert not alx.report(state).findings


def test_with_multisteps_observe_sees_every_micro_batch():
    def train(batches, tx):
        def step(carry, batch):
            x, opt_state, dual = carry
            gradient, violation = jax.grad(lambda x: alx.penalty(dual, (x * batch).mean()), has_aux=True)(x)
            update, opt_state = tx.update(gradient + x - 2, opt_state)
            dual, _ = alx.observe(dual, violation, num_examples=len(batch), update_examples=12)
            return (x + update, opt_state, dual), None

        dual = alx.at_most(1.0, method=alx.methods.pid())
        (x, _, dual), _ = jax.lax.scan(step, (0.0, tx.init(jnp.zeros(())), dual), batches)
        return x, dual.multiplier

    data = np.random.default_rng(0).uniform(size=(50, 12)) + 0.5
    close(train(data.reshape(-1, 4), optax.MultiSteps(optax.sgd(0.1), 3)), train(data, optax.sgd(0.1)), 1e-5)


@pytest.mark.slow
def test_inject_hyperparams_and_apply_if_finite():
    def make(learning_rate, radius):
        inner = alx.projected(optax.sgd(learning_rate), lambda x: x @ x - radius**2)
        return alx.constrained(inner, jnp.sum, alx.at_most(10))

    tx, x = optax.apply_if_finite(optax.inject_hyperparams(make)(0.0, 1.0), 3), jnp.array([1.0, 0])
    state, update = optax.tree.set(tx.init(x), radius=jnp.array(1.1)), jax.jit(tx.update)
    step, state = update(jnp.full(2, np.nan), state, x)
    assert not step.any() and state.total_notfinite == 1
    close(update(x, state, x)[0], [0.1, 0], 1e-5)


@pytest.mark.slow
def test_optax_tree_tools_and_masking():
    inner = alx.constrained(
        alx.projected(optax.adam(0.1), lambda p: p["a"].sum() - 1), lambda p: p["a"][0], alx.at_most(9)
    )
    tx = optax.partition({"held": inner, "free": optax.sgd(0.5)}, {"a": "held", "b": "free"})
    params = {"a": jnp.zeros(2), "b": jnp.zeros(2)}
    path, state = descend(tx, lambda p: toward(1.0)(p["a"] + p["b"]), params, 30)
    close((path["a"][-1].sum(), (path["a"] + path["b"])[-1]), (1, np.ones(2)), 1e-4)
    assert optax.tree.get(state, "count") == 30
    marked = optax.tree.map_params(inner, lambda _: "moment", inner.init(params))
    assert jax.tree.leaves(marked.inner_state.inner_state[0].mu) == ["moment"] * 2
