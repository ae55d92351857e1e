"""Flax NNX and Equinox models as `params`: split into arrays that JAX can transform, and merged again."""

import sys
from typing import Any, NamedTuple

import jax

from alx._arrays import PyTree, edit_nodes, name_of, nodes

NNX, EQUINOX = "flax.nnx", "equinox"


class Merge(NamedTuple):
    """Builds a new model from its arrays. It is equal for models of one structure, so it can be a static argument."""

    structure: Any  # The pytree above the members.
    members: tuple[tuple[str | None, Any], ...]  # Each member's library, and what it holds besides arrays.

    def __call__(self, trainable: PyTree, state: PyTree) -> PyTree:
        arrays = zip(self.members, self.structure.flatten_up_to(trainable), state, strict=True)
        return self.structure.unflatten([_merge_member(*member, *parts) for member, *parts in arrays])


def split(tree: PyTree) -> tuple[PyTree, PyTree, Merge]:
    """Split a model, or a pytree that holds models, into what is trainable, its state, and their `Merge`.

    Trainable is what the library's own gradient function differentiates, and all that is outside a model. The state is
    the other arrays, such as BatchNorm's statistics and Dropout's random stream.
    """
    members, structure = _members(tree)
    trainables, states, statics = zip(*map(_split_member, members), strict=True)
    return structure.unflatten(trainables), states, Merge(structure, statics)


def update(tree: PyTree, state: PyTree) -> None:
    """Write the state of a copy back into the NNX objects of `tree`, as NNX's own transformations do."""
    for member, variables in zip(_members(tree)[0], state, strict=True):
        if isinstance(member, _class(NNX, "Pytree")):
            sys.modules[NNX].update(member, variables)


def unwrapped(opt_state: PyTree) -> PyTree:
    """The state of an `nnx.Optimizer` as Optax made it. NNX keeps each of its arrays in a variable."""
    return edit_nodes(opt_state, _class(NNX, "Variable"), lambda variable: variable[...])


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
    graphs = [sys.modules[NNX].iter_graph(model) for _, model in nodes(tree, kinds[0])]
    variables = [i for graph in graphs for i in {id(x) for _, x in graph if isinstance(x, _class(NNX, "Variable"))}]
    if len(set(variables)) < len(variables):
        raise ValueError("Two of the NNX objects given share a variable. Put them into one nnx.Module, and pass that.")
    return jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, kinds) or not nodes(node, kinds))


def _split_member(member: Any) -> tuple[PyTree, PyTree, tuple[str | None, Any]]:
    if isinstance(member, _class(NNX, "Pytree")):
        graph, trainable, state = sys.modules[NNX].split(member, _class(NNX, "Param"), ...)
        return trainable, state, (NNX, graph)
    if isinstance(member, _class(EQUINOX, "Module")):
        equinox = sys.modules[EQUINOX]
        trainable, rest = equinox.partition(member, equinox.is_inexact_array)
        state, static = equinox.partition(rest, equinox.is_array)
        leaves, structure = jax.tree.flatten(static)  # A model that holds a list cannot be hashed as it is.
        return trainable, state, (EQUINOX, (structure, tuple(leaves)))
    return member, None, (None, None)


def _merge_member(library: str | None, static: Any, trainable: PyTree, state: PyTree) -> PyTree:
    if library == NNX:
        return sys.modules[NNX].merge(static, trainable, state, copy=True)
    if library == EQUINOX:
        return sys.modules[EQUINOX].combine(trainable, state, jax.tree.unflatten(*static))
    return trainable
