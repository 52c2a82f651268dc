"""Sends a checkpoint's recomputation the way that its forward went, whatever was switched since.

Our function and the original save different tensors, so a checkpoint cannot mix them. Autograd
numbers its nodes as they are made, and the node that asks for a recomputation dates its forward.
"""

import bisect
import math

from deform_compat.core import private


class History:
    """When one function's calls came to us."""

    def __init__(self) -> None:
        self._changes: list[tuple[float, bool]] = [(-math.inf, False)]

    def note(self, served: bool) -> None:
        now = private.next_node_number()
        if self._at(now) != served:
            self._changes.insert(self._place(now), (now, served))

    def is_served(self, switched_on: bool) -> bool:
        """For a call under a checkpoint's hooks."""
        node = private.running_node()
        served = switched_on if node is None else self._at(node._sequence_nr())
        self.note(served)
        return served

    def _at(self, number: int) -> bool:
        return self._changes[self._place(number) - 1][1]

    def _place(self, number: int) -> int:
        return bisect.bisect_right([start for start, _ in self._changes], number)
