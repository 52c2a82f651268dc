"""The CPU."""

import torch

from deform_compat.core.device import Device


class Cpu(Device):
    order, fast_order = ("native", "cpu", "portable"), ("cpu", "portable")
    has_embedding_bag, longest_sum = True, None

    def present(self) -> dict[str, str]:
        return {"cpu": ""}

    def conditions(self, like: torch.Tensor) -> int:
        return torch.get_num_threads()

    def wait(self, device: torch.device) -> None:
        pass

    def tile_values(self, device: torch.device) -> int:
        return 1 << 22  # near its cache
