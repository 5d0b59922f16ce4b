"""The names of a captured graph's inputs and outputs."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Slot:
    """The identity of one input or output of the graph. State has a `name`; the rest has an `index` into the leaves.

    Input roles: parameter, buffer, constant, input, tangent.
    Output roles: output, buffer_update, input_update, parameter_gradient, input_gradient.

    A graph whose effects are replayed also has outputs past the last leaf, and the role observed_gradient.
    """

    role: str
    name: str | None = None
    index: int | None = None
