"""What the portable back ends share: off a CPU, they prove themselves at first use."""

from __future__ import annotations

from typing import Any, ClassVar

from deform_compat.checking.probe import probe_samples
from deform_compat.core.device import device_of
from deform_compat.core.torch_state import is_ordinary
from deform_compat.operators.backend import Backend, Rounding
from deform_compat.operators.base import CallT


class PortableBackend(Backend[CallT]):
    name = "portable"
    probes: ClassVar[tuple[dict[str, Any], ...]]  # options of the operator's sample()

    def rounding(self, call: CallT) -> Rounding:
        return Rounding(products=device_of(call.input).reduces_matmul())

    def reasons(self, call: CallT) -> list[str]:
        if call.input.is_cpu or not is_ordinary(call.input):
            return []
        return probe_samples(self, call, self.probes, last_resort=True)
