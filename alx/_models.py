"""Flax NNX and Equinox models as `params`: split into arrays that JAX can transform, and merged again.

Neither library is imported here. A model of theirs can exist only if the caller has imported the library.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from alx._trees import PyTree, edit_nodes, nodes


class Parts(NamedTuple):
    """What `split` returns. `merge(trainable, state)` builds a new model, which shares no variable with the old one."""

    trainable: PyTree  # What the library's own gradient function differentiates. The gradient has this structure.
    state: PyTree  # The other arrays, such as BatchNorm's statistics and Dropout's random stream.
    merge: Callable[[PyTree, PyTree], PyTree]


def _nnx_type() -> Any:
    return getattr(sys.modules.get("flax.nnx"), "Pytree", ())


def _equinox_type() -> Any:
    return getattr(sys.modules.get("equinox"), "Module", ())


def split(params: PyTree) -> Parts:
    """Split a model, or a pytree that holds models. Every leaf outside a model is trainable."""
    members, structure = jax.tree.flatten(params, is_leaf=lambda node: isinstance(node, (_nnx_type(), _equinox_type())))
    parts = [_split_one(member) for member in members]
    merges = [part.merge for part in parts]

    def merge(trainable: PyTree, state: PyTree) -> PyTree:
        pieces = zip(merges, structure.flatten_up_to(trainable), state, strict=True)
        return structure.unflatten([merge_one(*arrays) for merge_one, *arrays in pieces])

    return Parts(structure.unflatten([part.trainable for part in parts]), [part.state for part in parts], merge)


def _split_one(node: Any) -> Parts:
    if isinstance(node, _nnx_type()):
        nnx = sys.modules["flax.nnx"]
        graph, trainable, state = nnx.split(node, nnx.Param, ...)
        return Parts(trainable, state, lambda *arrays: nnx.merge(graph, *arrays, copy=True))
    if isinstance(node, _equinox_type()):
        equinox = sys.modules["equinox"]
        trainable, rest = equinox.partition(node, equinox.is_inexact_array)
        state, static = equinox.partition(rest, equinox.is_array)
        return Parts(trainable, state, lambda *arrays: equinox.combine(*arrays, static))
    return Parts(node, None, lambda trainable, _: trainable)


def for_inference(params: PyTree) -> PyTree:
    """A copy in which Dropout is off and BatchNorm uses its stored statistics."""
    params = copy(params)
    for _, model in nodes(params, getattr(sys.modules.get("flax.nnx"), "Module", ())):
        model.eval()
    return edit_nodes(params, _equinox_type(), lambda model: sys.modules["equinox"].nn.inference_mode(model))


def copy(tree: PyTree) -> PyTree:
    """`tree` with its NNX objects copied, so that a function that JAX is tracing may change their variables."""

    def copy_one(node: Any) -> Any:
        trainable, state, merge = _split_one(node)
        return merge(trainable, state)

    return edit_nodes(tree, _nnx_type(), copy_one) if _nnx_objects(tree) else tree


def mutable_state(tree: PyTree) -> list[PyTree]:
    """The variables that a call may have changed, for each NNX object in `tree`."""
    return [_split_one(node).state for node in _nnx_objects(tree)]


def update(tree: PyTree, states: list[PyTree]) -> None:
    """Write the `mutable_state` of a copy back into the NNX objects of `tree`, as NNX's own transformations do."""
    for node, state in zip(_nnx_objects(tree), states, strict=True):
        sys.modules["flax.nnx"].update(node, state)


def _nnx_objects(tree: PyTree) -> list[Any]:
    found = [node for _, node in nodes(tree, _nnx_type())] if _nnx_type() else []
    if len(found) > 1:
        nnx = sys.modules["flax.nnx"]
        variables = [id(x) for node in found for _, x in nnx.iter_graph(node) if isinstance(x, nnx.Variable)]
        if len(set(variables)) < len(variables):
            raise ValueError(
                "Two of the NNX objects given share a variable. Put them into one nnx.Module, and pass that."
            )
    return found
