"""Argument checks that raise on concrete values and return a mask on traced ones."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def loops_in_python_unless_traced(value: Any) -> contextlib.AbstractContextManager:
    """Outside jit, JAX's loops and branches would be compiled again at every call. In this context Python runs them."""
    return contextlib.nullcontext() if is_traced(value) else jax.disable_jit()


def numbers(name: str, value: Any) -> Any:
    """`value` as an array of real numbers: NumPy's unless it is traced, so that it can be checked in jit."""
    try:
        array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a number or an array of numbers, but got {value!r}.") from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{name} must be a real number or an array of them, but got {value!r}.")
    return array


def floats(name: str, value: Any) -> Array:
    """`value` as a JAX array of the default float type. Unlike `numbers`, it leaves data on its device."""
    if not isinstance(value, jax.Array) or jnp.iscomplexobj(value):
        value = numbers(name, value)
    return jnp.asarray(value, jnp.result_type(float))


def scalar(name: str, value: Any) -> Any:
    return _single(name, numbers(name, value))


def flag(name: str, value: Any) -> bool:
    """A Boolean setting that selects which formula is compiled, and so cannot be traced."""
    if is_traced(value):
        raise TypeError(f"{name} was traced, but it picks a rule. Close over a Python bool, or mark it static.")
    return bool(scalar(name, value))


def positive_integers(**arguments: Any) -> None:
    """Refuse any of the arguments that is not an integer above 0."""
    for name, given in arguments.items():
        if not isinstance(given, int | np.integer) or given < 1:
            raise ValueError(f"{name} must be a positive integer, but got {given!r}.")


def single_float(name: str, value: Any) -> Array:
    return _single(name, floats(name, value))


def _single(name: str, array: Any) -> Any:
    if array.shape:
        raise ValueError(f"{name} must be a single number, but got shape {array.shape}.")
    return array


def require(holds: Any, name: str, value: Any, expected: str) -> Any:
    """Raise if `holds` is known to be false anywhere; else return it, for the caller to act on if traced."""
    if not is_traced(holds) and not np.all(holds):
        offender = np.broadcast_to(value, np.shape(holds))[~np.asarray(holds)][0]
        raise ValueError(f"{name} must be {expected}, but got {offender}.")
    return holds


def poison(valid: Any, value: Any) -> Any:
    """`value`, with NaN where a check failed that was traced and so could not raise."""
    return jnp.where(valid, value, jnp.nan) if is_traced(valid) else value


def finite(name: str, value: Any) -> Any:
    """`value` in the default float type, checked to be finite there."""
    with np.errstate(over="ignore"):
        array = numbers(name, value).astype(jnp.result_type(float))
    return poison(require(abs(array) < np.inf, name, value, f"finite in {array.dtype}"), array)


def setting(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
) -> Any:
    """A finite scalar within the given limits, or NaN if it is traced and outside them."""
    array = finite(name, scalar(name, value))
    if above is not None:
        array = poison(require(array > above, name, value, f"above {above}"), array)
    if at_least is not None:
        array = poison(require(array >= at_least, name, value, f"at least {at_least}"), array)
    if below is not None:
        array = poison(require(array < below, name, value, f"below {below}"), array)
    return array
