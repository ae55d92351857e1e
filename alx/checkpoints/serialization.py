"""How states are saved with `flax.serialization`, and `migrate`, which opens earlier formats with Orbax.

Format 3 is the fields of `DualState` that are not static, the methods' settings and memories, and the fields of
`ConstrainedState`, `SearchState`, `ProjectionState` and `Best`. A change to any of them needs a new format.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, traverse_util

from alx._arrays import T, name_of
from alx.checkpoints import format_1, format_2
from alx.checkpoints.format_2 import Saved
from alx.multipliers.state import DualState
from alx.projection.transformations import ProjectionState
from alx.wrappers.constrained import SearchState

FORMAT = 3
STATES = (DualState, ProjectionState, SearchState)
SAME_CALLS = "Restore into a state built by the same calls as the one saved."


def migrate(restore: Callable[[Any], Any], like: T) -> T:
    """Open a checkpoint of any format with Orbax, or with any checkpointer that restores into a template.

    With `flax.serialization` this is not needed: `from_bytes` opens every format.

    Args:
        restore: Takes a template and returns the checkpoint, as `lambda like: checkpointer.restore(path, like)`. It is
            called with each format's template in turn, until it raises no `ValueError`.
        like: A pytree like the one that was saved, with its states built by the same calls. It may come from
            `jax.eval_shape`.
    """
    try:
        return restore(like)
    except ValueError as error:
        for earlier in (format_2, format_1):
            try:
                saved = restore(earlier.template(like))
            except ValueError:
                continue
            return jax.tree.map(_filled, like, saved, is_leaf=lambda node: isinstance(node, STATES))
        error.add_note(f"The checkpoint matches the template in no format of alx. {SAME_CALLS}")
        raise


def _filled(like: Any, old: Any) -> Any:
    """A state of alx, from what was restored into an earlier format's template. Any other leaf is as restored."""
    return serialization.from_state_dict(like, serialization.to_state_dict(old)) if isinstance(like, STATES) else old


def _saved_dual(state: DualState) -> Saved:
    return {"format": FORMAT} | serialization.to_state_dict(_fields(state))


def _restored_dual(like: DualState, saved: Saved) -> DualState:
    if "packed" in saved:
        saved = format_2.unpacked(like, saved["packed"])
    if "ledger" in saved:
        _expect("bounds of shape", np.shape(saved["bound"]), like.stored_bound.shape)
        saved = format_1.upgraded_dual(like, saved)
    if "format" not in saved:
        _refuse(f"the entries {list(saved)}", "one dual state")
    if saved["format"] not in (2, FORMAT):
        _refuse(f"format {saved['format']}", f"format {FORMAT}", "Upgrade alx.")
    fields = {name: field for name, field in saved.items() if name != "format"}
    if saved["format"] == 2:  # It kept the fields under the name of the kind, and then that of the method.
        ((kind, by_method),) = fields.items()
        ((method, parts),) = by_method.items()
        _expect("a state of", f"{kind} with {method}", f"{like.kind} with {type(like.method).__name__}")
        _expect("bounds of shape", np.shape(parts["rows"]["bound"]), like.stored_bound.shape)
        fields = format_2.upgraded(like, parts)
    _expect("the signature", [*fields["signature"]], [*like.signature])
    template = _fields(like)
    _expect_same_arrays(fields, serialization.to_state_dict(template))
    restored = serialization.from_state_dict(template, fields)
    return dataclasses.replace(like, **jax.tree.map(lambda leaf, old: jnp.array(leaf, old.dtype), restored, template))


def _expect_same_arrays(saved: Saved, expected: Saved) -> None:
    """Flax would put an array where the template has None, or one of another shape, without complaint."""
    saved, expected = (
        {name: np.shape(leaf) for name, leaf in traverse_util.flatten_dict(tree, sep="/").items() if leaf is not None}
        for tree in (saved, expected)
    )
    for name in sorted(saved.keys() | expected.keys()):
        if saved.get(name) != expected.get(name):
            _refuse(*(f"{name} of shape {one[name]}" if name in one else f"no {name}" for one in (saved, expected)))


def _expect(what: str, saved: object, expected: object) -> None:
    if saved != expected:
        _refuse(f"{what} {saved}", str(expected))


def _refuse(saved: str, expected: str, remedy: str = SAME_CALLS) -> None:
    path = serialization.current_path()
    raise ValueError(f"The checkpoint has {saved} at {path!r}, but the state to restore into has {expected}. {remedy}")


def _fields(state: DualState | ProjectionState | SearchState) -> Saved:
    """The fields that are not static, by name."""
    return {name_of(path): field for path, field in jax.tree.leaves_with_path(state, lambda node: node is not state)}


def _saved_wrapper(state: ProjectionState | SearchState) -> Saved:
    return serialization.to_state_dict(_fields(state))


def _restored_wrapper(like: ProjectionState | SearchState, saved: Saved) -> ProjectionState | SearchState:
    return like.replace(**serialization.from_state_dict(_fields(like), format_1.upgraded_wrapper(like, saved)))


serialization.register_serialization_state(DualState, _saved_dual, _restored_dual)
serialization.register_serialization_state(SearchState, _saved_wrapper, _restored_wrapper, override=True)
serialization.register_serialization_state(ProjectionState, _saved_wrapper, _restored_wrapper, override=True)
