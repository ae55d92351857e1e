"""Flax NNX and Equinox models as `params`: split into arrays that JAX can transform, and merged again."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from alx._trees import PyTree, edit_nodes, name_of, nodes

NNX, EQUINOX = "flax.nnx", "equinox"


class Parts(NamedTuple):
    """What `split` returns. `merge(trainable, state)` builds a new model that shares no variable with the old one."""

    trainable: PyTree  # What the library's own gradient function differentiates. The gradient has this structure.
    state: PyTree  # The other arrays, such as BatchNorm's statistics and Dropout's random stream.
    merge: Callable[[PyTree, PyTree], PyTree]


def split(tree: PyTree) -> Parts:
    """Split a model, or a pytree that holds models. All that is outside a model is trainable."""
    members, structure = _members(tree)
    trainables, states, merges = zip(*map(_split_member, members), strict=True)

    def merge(trainable: PyTree, state: PyTree) -> PyTree:
        arrays = zip(merges, structure.flatten_up_to(trainable), state, strict=True)
        return structure.unflatten([merge_member(*parts) for merge_member, *parts in arrays])

    return Parts(structure.unflatten(trainables), states, merge)


def update(tree: PyTree, state: PyTree) -> None:
    """Write the state of a copy back into the NNX objects of `tree`, as NNX's own transformations do."""
    for member, variables in zip(_members(tree)[0], state, strict=True):
        if isinstance(member, _class(NNX, "Pytree")):
            sys.modules[NNX].update(member, variables)


def for_inference(tree: PyTree) -> PyTree:
    """`tree` with Dropout off, and with BatchNorm using its stored statistics. NNX models are changed in place."""

    def switch(path: tuple[Any, ...], leaf: Any) -> Any:  # `eqx.nn.inference_mode` fails on a filtered model.
        return True if name_of(path[-1:]) == "inference" else leaf

    for _, model in nodes(tree, _class(NNX, "Module")):
        model.eval()
    return edit_nodes(tree, _class(EQUINOX, "Module"), lambda model: jax.tree.map_with_path(switch, model))


def _class(library: str, name: str) -> Any:
    """Neither library is imported here: a model can exist only if the caller has imported it. () matches nothing."""
    return getattr(sys.modules.get(library), name, ())


def _members(tree: PyTree) -> tuple[list[Any], Any]:
    """The models in `tree` and the largest subtrees that hold none, and the structure above them."""
    kinds = _class(NNX, "Pytree"), _class(EQUINOX, "Module")
    variables = [variable for _, model in nodes(tree, kinds[0]) for variable in _variables(model)]
    if len(set(variables)) < len(variables):
        raise ValueError("Two of the NNX objects given share a variable. Put them into one nnx.Module, and pass that.")
    return jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, kinds) or not nodes(node, kinds))


def _variables(model: Any) -> set[int]:
    return {id(node) for _, node in sys.modules[NNX].iter_graph(model) if isinstance(node, _class(NNX, "Variable"))}


def _split_member(member: Any) -> Parts:
    if isinstance(member, _class(NNX, "Pytree")):
        nnx = sys.modules[NNX]
        graph, trainable, state = nnx.split(member, nnx.Param, ...)
        return Parts(trainable, state, lambda *arrays: nnx.merge(graph, *arrays, copy=True))
    if isinstance(member, _class(EQUINOX, "Module")):
        equinox = sys.modules[EQUINOX]
        trainable, rest = equinox.partition(member, equinox.is_inexact_array)
        state, static = equinox.partition(rest, equinox.is_array)
        return Parts(trainable, state, lambda *arrays: equinox.combine(*arrays, static))
    return Parts(member, None, lambda trainable, _: trainable)
