"""Every optimizer in `optax` and `optax.contrib`, set up to solve a small problem of unit scale in `STEPS` steps."""

import inspect

import jax
import optax
from optax import contrib

STEPS = 3000


def decaying(rate):
    return optax.cosine_decay_schedule(rate, STEPS)


def damped(optimizer):
    """For an optimizer whose learning rate is missing, or cannot be a schedule."""
    return optax.chain(optimizer, optax.scale_by_schedule(decaying(1.0)))


def _by_name(module, names, rate, **settings):
    return {name: lambda name=name: getattr(module, name)(decaying(rate), **settings) for name in names.split()}


# Weight decay is off, as it moves the answer. Each value is a function that builds the optimizer.
OPTIMIZERS = {
    **_by_name(optax, "adabelief adam adamax adan amsgrad lamb novograd radam rmsprop sign_sgd signum yogi", 0.03),
    **_by_name(optax, "adafactor optimistic_adam_v2 optimistic_gradient_descent sgd", 0.03),
    **_by_name(optax, "adamaxw adamw lion", 0.03, weight_decay=0.0),
    **_by_name(optax, "adagrad", 0.3),
    **_by_name(optax, "adadelta lars", 3.0),
    **_by_name(optax, "noisy_sgd", 0.03, eta=1e-4, key=0),
    **_by_name(contrib, "acprop ademamix adopt galore madgrad muon simplified_ademamix", 0.03),
    **_by_name(contrib, "sophia", 0.03, weight_decay=0.0),
    **_by_name(contrib, "dadapt_adamw dog dowg momo momo_adam prodigy", 1.0),
    "fromage": lambda: optax.fromage(decaying(0.03)),
    "lbfgs": optax.lbfgs,
    "optimistic_adam": lambda: damped(optax.optimistic_adam(0.03)),
    "polyak_sgd": lambda: optax.polyak_sgd(0.1, decaying(1.0)),
    "rprop": lambda: damped(optax.rprop(0.01)),
    "sm3": lambda: damped(optax.sm3(0.3)),
    "cocob": contrib.cocob,
    "dpsgd": lambda: contrib.dpsgd(decaying(0.03), 100.0, 0.0, 0),
    "mechanize": lambda: contrib.mechanize(optax.adam(decaying(1.0)), weight_decay=0.0),
    "reduce_on_plateau": lambda: optax.chain(optax.sgd(0.03), contrib.reduce_on_plateau()),
    "sam": lambda: contrib.sam(optax.adam(decaying(0.03)), _adversary()),
    "opaque sam": lambda: contrib.sam(optax.adam(decaying(0.03)), _adversary(), opaque_mode=True),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(0.03), 0.03),
    "schedule_free_adamw": lambda: contrib.schedule_free_adamw(0.03),
    "schedule_free_sgd": lambda: contrib.schedule_free_sgd(0.03),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(optax.adam(decaying(0.03))),
    "backtracking": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(15)),
    "lookahead": lambda: optax.lookahead(optax.adam(decaying(0.03)), 5, 0.5),  # It needs optax.LookaheadParams.
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(optax.cosine_decay_schedule(0.03, STEPS // 2)), 2),
}

# Public functions of the two modules that are not optimizers, besides the `scale_by_...` parts.
NOT_OPTIMIZERS = {
    "differentially_private_aggregate",
    "hutchinson_estimator_diag_hessian",
    "normalize",
    "schedule_free_eval_params",
}


def _adversary():
    """`contrib.normalize` would divide 0 by 0 once the run has converged to the last bit."""
    return optax.chain(optax.normalize_by_update_norm(), optax.sgd(1e-4))


def missing():
    """The optimizers of the installed Optax that `OPTIMIZERS` lacks."""
    aliases = {name for name, f in inspect.getmembers(optax, inspect.isfunction) if f.__module__.endswith("alias")}
    contributed = {name for name, _ in inspect.getmembers(contrib, inspect.isfunction)}
    return (
        {name for name in aliases | contributed if not name.startswith("scale_by")} - NOT_OPTIMIZERS - set(OPTIMIZERS)
    )


def extra_args(name, loss, params):
    """What this optimizer's `update` needs besides the gradient, as its own documentation passes it."""
    if name in ("lbfgs", "backtracking"):
        return {"value": loss(params), "grad": jax.grad(loss)(params), "value_fn": loss}
    if name in ("polyak_sgd", "momo", "momo_adam", "reduce_on_plateau"):
        return {"value": loss(params)}
    if name == "sophia":
        return {"obj_fn": loss}
    if name == "opaque sam":
        return {"grad_fn": lambda params, _: jax.grad(loss)(params)}
    return {}
