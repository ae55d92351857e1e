"""How `finish` keeps the constraints of `projected`: it measures only models that have been projected onto them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from alx import _models
from alx._arrays import PyTree, nodes
from alx.projection.layer import project
from alx.projection.problem import Mask, movable_of_kind
from alx.projection.transformations import Definition, ProjectionState, state_at


class Projections(NamedTuple):
    """The projections in an optimizer's state. Calling this calls `terms` on the nearest model that meets them."""

    definitions: tuple[Definition, ...]
    terms: Callable[..., PyTree]

    @classmethod
    def of(cls, opt_state: PyTree, terms: Callable[..., PyTree], model: PyTree, mask: Mask) -> "Projections":
        """Each projection may move only the leaves that both its own mask and `mask` leave free."""
        params, definitions = _models.split(model)[0], []
        free = jax.tree.unflatten(jax.tree.structure(params), movable_of_kind(mask, params, jnp.floating))
        for _, state in nodes(opt_state, ProjectionState):
            if state.definition is None or not state.is_defined:
                raise ValueError(
                    "finish cannot call the constraint of projected, as that needs constraint_args or is not the "
                    "function that made this state. Pass the dual states alone, and apply alx.project to the "
                    "parameters, both inside terms and to what finish returns."
                )
            flags = zip(state.definition.movable, jax.tree.leaves(_arguments(state.definition, free)[0]), strict=True)
            definitions.append(replace(state.definition, movable=tuple(map(all, flags))))
        return cls(tuple(definitions), terms)

    def __call__(self, model: PyTree, *batch: PyTree) -> PyTree:
        return self.terms(self.nearest(model), *batch)

    def nearest(self, model: PyTree) -> PyTree:
        for definition in self.definitions:
            params, state, merge = _models.split(model)
            own, options = _arguments(definition, params)
            leaves = dict(jax.tree.leaves_with_path(params) + jax.tree.leaves_with_path(project(own, **options)[0]))
            model = merge(jax.tree.unflatten(jax.tree.structure(params), leaves.values()), state)
        return model

    def states(self, model: PyTree) -> list[optax.OptState]:
        """For the report, each projection's state at `model`."""
        given = (_arguments(definition, _models.split(model)[0]) for definition in self.definitions)
        return [state_at(own, **options) for own, options in given]


def _arguments(definition: Definition, params: PyTree) -> tuple[PyTree, dict]:
    """The leaves that the projection sees, which under `optax.partition` are not all, and its keyword arguments."""
    leaves, mask = dict(jax.tree.leaves_with_path(params)), definition.structure.unflatten(definition.movable)
    options = {"equality": definition.equality, "inequality": definition.inequality, "mask": mask}
    return jax.tree.map_with_path(lambda path, _: leaves[path], mask), options
