"""Sends a checkpoint's recomputation the way that its forward went, whatever was switched since.

Our operator and the original save different tensors, so a checkpoint cannot mix the two. Autograd
numbers its nodes as it makes them, which gives us a clock. A recomputation runs inside the backward
of some node, and the number of that node tells when the forward ran.
"""

import bisect
import math
from typing import NamedTuple

from deform_compat.core import private


class _Period(NamedTuple):
    """It lasts until the next period starts."""

    start: float  # The number of its first autograd node.
    is_ours: bool


class History:
    """When the calls of one function came to us, and when they went to the original."""

    def __init__(self) -> None:
        self._periods = [_Period(start=-math.inf, is_ours=False)]

    def record(self, is_ours: bool) -> None:
        """Notes which way the calls go from now on."""
        now = private.next_node_number()
        if self._was_ours(now) != is_ours:
            # Each thread numbers its own nodes, so the new period may not be the last.
            self._periods.insert(self._periods_started_by(now), _Period(now, is_ours))

    def decide(self, is_wanted: bool) -> bool:
        """Whether a call inside a checkpoint comes to us. ``is_wanted`` is what the settings say.

        A forward follows the settings, and a recomputation follows its forward.
        """
        node = private.running_node()
        is_ours = is_wanted if node is None else self._was_ours(node._sequence_nr())
        self.record(is_ours)
        return is_ours

    def _was_ours(self, node_number: int) -> bool:
        latest = self._periods_started_by(node_number) - 1
        return self._periods[latest].is_ours

    def _periods_started_by(self, node_number: int) -> int:
        starts = [period.start for period in self._periods]
        return bisect.bisect_right(starts, node_number)
