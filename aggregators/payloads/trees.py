"""A decision tree as five arrays, and the checks that make it safe to walk."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from aggregators.kernels.devices import Array
from aggregators.payloads.codec import Form, Tensor
from aggregators.payloads.envelope import Schema, Screened, decoder_of

LEAF = -1
_TYPES = {
    "left": "int32",
    "right": "int32",
    "feature": "int32",
    "threshold": "float64",
    "probability": "float64",
}


class Tree(Schema):
    """Node 0 is the root. A row goes left if float32(x[feature]) <= threshold. A leaf's children are -1."""

    left: Screened
    right: Screened
    feature: Screened
    threshold: Screened
    probability: Screened

    @model_validator(mode="after")
    def _is_a_tree(self, info: ValidationInfo) -> Self:
        limits = decoder_of(info).limits
        size = self.left.values.size
        if not 0 < size <= limits.max_nodes:
            raise ValueError(f"must have 1 to max_nodes={limits.max_nodes} nodes")
        for name, tensor in self:
            if tensor.values.shape != (size,) or tensor.kind == "bool":
                raise ValueError(f"{name} must be a vector with one number for each node")
            if _TYPES[name] == "int32" and not (tensor.within(-2, 2**31 - 1) and np.all(tensor.values % 1 == 0)):
                raise ValueError(f"{name} must hold indices")
        if not self.probability.within(0, 1):
            raise ValueError("probability must lie between 0 and 1")
        left, right, feature = (tensor.values.astype(np.int64) for tensor in (self.left, self.right, self.feature))
        inner = left != LEAF
        children = np.concatenate([left[inner], right[inner]])
        if np.any(right[~inner] != LEAF) or np.any(feature[inner] < 0):
            raise ValueError("a node must have two children and a feature, or -1 for both children")
        if not np.array_equal(np.sort(children), np.arange(1, size)):
            raise ValueError("every node but the root must be the child of exactly one node")
        # Every node now has one parent, but some could still form a ring apart from the root. So walk down from it.
        level, reached = np.zeros(1, np.int64), 0
        for _ in range(limits.max_tree_depth + 1):
            reached += len(level)
            level = level[inner[level]]
            if not len(level):
                break
            level = np.concatenate([left[level], right[level]])
        if reached < size:
            raise ValueError(f"has a cycle, or more than max_tree_depth={limits.max_tree_depth} levels")
        return self

    @property
    def features_used(self) -> int:
        return int(self.feature.values[self.left.values != LEAF].astype(np.int64).max(initial=-1)) + 1

    def arrays(self) -> dict[str, Array]:
        """Copies, in the standard types."""
        return {name: tensor.values.astype(_TYPES[name]) for name, tensor in self}

    def tensors(self, form: Form) -> dict[str, Tensor]:
        return {name: Tensor(values, _TYPES[name], form) for name, values in self.arrays().items()}


def _not_too_many(value: Any, info: ValidationInfo) -> Any:
    most = decoder_of(info).limits.max_trees
    if not isinstance(value, list | tuple) or not 0 < len(value) <= most:
        raise ValueError(f"must be a list of 1 to max_trees={most} trees")
    return value


Trees = Annotated[list[Tree], Field(fail_fast=True), BeforeValidator(_not_too_many)]
