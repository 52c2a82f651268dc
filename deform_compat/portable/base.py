"""What the portable back ends share: off a CPU, they prove themselves at first use."""

from __future__ import annotations

from typing import Any, ClassVar

from deform_compat.checking.probe import probe
from deform_compat.core.dtypes import dtype_name
from deform_compat.core.torch_state import is_ordinary
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import CallT


class PortableBackend(Backend[CallT]):
    name = "portable"
    probes: ClassVar[tuple[dict[str, Any], ...]]  # options of the operator's sample()

    def reasons(self, call: CallT) -> list[str]:
        data = call.input
        if data.is_cpu or not is_ordinary(data):
            return []
        device, dtype = data.device, data.dtype

        def calls() -> list[CallT]:
            return [call.operator.sample(device=device, dtype=dtype, **o) for o in self.probes]

        subject = f"{dtype_name(dtype)} on {device}"
        return probe(self, device, dtype, subject, calls, call.training, last_resort=True)
