"""One run of a job."""

import jax
import optax

import alx
from benchmarks.jobs.job import differentiable, value_of


def duals_of(job, **arguments):
    return {name: getattr(alx, kind)(bound, **arguments) for name, (kind, bound) in job.bounds.items()}


def with_gradients(terms, params, duals, batch):
    """The gradient, the next duals and the values, by `alx.value_and_grad`."""

    def with_values(params, batch):
        loss, values = terms(params, batch)
        return loss, values, values

    (_, values), grads, duals = alx.value_and_grad(with_values, has_aux=True)(params, duals, batch)
    return grads, duals, values


def with_values_only(terms, params, duals, batch):
    """The same, by `alx.penalty` and `alx.observe`."""

    def objective(params):
        loss, values = terms(params, batch)
        penalty, violations = alx.penalty(duals, values)
        return differentiable(loss) + penalty, (value_of(loss), values, violations)

    grads, (loss, values, violations) = jax.grad(objective, has_aux=True)(params)
    return grads, alx.observe(duals, violations, loss=loss)[0], values


def with_no_loss(terms, params, duals, batch):
    """The same, with no loss given to `alx.observe`."""

    def objective(params):
        loss, values = terms(params, batch)
        penalty, violations = alx.penalty(duals, values)
        return differentiable(loss) + penalty, (values, violations)

    grads, (values, violations) = jax.grad(objective, has_aux=True)(params)
    return grads, alx.observe(duals, violations)[0], values


def train(job, key, duals, path=with_values_only):
    """The last parameters, and the values and the multipliers at each gradient step."""

    def on_draw(carry, drawn):
        key, step = drawn
        batch = job.draw(key, carry[0], step)

        def descend(carry, _):
            params, opt_state, duals = carry
            grads, duals, values = path(job.terms, params, duals, batch)
            updates, opt_state = job.optimizer.update(grads, opt_state, params)
            record = {n: value_of(v) for n, v in values.items()}, {n: d.multiplier for n, d in duals.items()}
            return (optax.apply_updates(params, updates), opt_state, duals), record

        return jax.lax.scan(descend, carry, length=job.repeats)

    first, rest = jax.random.split(key)
    params = job.init(first)
    draws = jax.random.split(rest, job.steps), jax.numpy.arange(job.steps)
    (params, _, _), records = jax.lax.scan(on_draw, (params, job.optimizer.init(params), duals), draws)
    return params, *jax.tree.map(lambda record: record.reshape(-1, *record.shape[2:]), records)
