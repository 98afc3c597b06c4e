"""How much one payload may ask of the coordinator."""

from typing import Annotated

from pydantic import Field

from aggregators.payloads.fields import Options, PositiveCount, Real


class Limits(Options):
    """Set in the constructor only: no payload can raise them."""

    max_clients: PositiveCount = Field(default=10_000, description="payloads in a round")
    max_tensors: PositiveCount = Field(default=100_000, description="tensors, coefficients or candidates in a payload")
    max_elements: PositiveCount = Field(default=250_000_000, description="numbers in a payload")
    max_nesting: Annotated[PositiveCount, Field(le=32)] = Field(default=8, description="dimensions of a tensor")
    max_name_length: PositiveCount = Field(default=256, description="characters in a name or a client id")
    max_trees: PositiveCount = Field(default=2_000, description="trees in a payload")
    max_nodes: PositiveCount = Field(default=200_000, description="nodes in a tree")
    max_tree_depth: PositiveCount = Field(default=128, description="levels of a tree")
    max_extra_coefficients: PositiveCount = Field(
        default=1_000, description="named coefficients in a payload, beyond ten times the median payload's"
    )
    max_hessian_size: PositiveCount = Field(default=5_000, description="rows of a Hessian")
    max_samples: PositiveCount = Field(default=1_000_000_000, description="a client's `n_samples`")
    max_magnitude: Annotated[Real, Field(gt=0, le=1e100)] = Field(
        default=1e12, description="absolute value of any number"
    )
