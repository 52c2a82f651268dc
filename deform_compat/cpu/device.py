"""What shared code may know of the CPU."""

import torch

from deform_compat.core.device import Device


class Cpu(Device):
    order = ("native", "cpu", "portable")
    fast_order = ("cpu", "portable")
    has_embedding_bag = True
    longest_sum = None

    def present(self) -> dict[str, str]:
        return {"cpu": ""}

    def conditions(self, like: torch.Tensor) -> int:
        return torch.get_num_threads()

    def wait(self, device: torch.device) -> None:
        """Work on the CPU is finished when its call returns."""

    def tile_values(self, device: torch.device) -> int:
        return 1 << 22  # This keeps the portable back end's buffers near the size of the cache.
