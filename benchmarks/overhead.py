"""What the default route adds to a tiny call, in microseconds."""

import statistics
import timeit

import torch
import torchvision
from torchvision.ops import deform_conv2d as imported_early

import deform_compat

CALLS, ROUNDS = 500, 21


def added(training: bool, early: bool) -> str:
    input, offset, mask = (torch.randn(1, channels, 3, 3) for channels in (2, 18, 9))
    weight = torch.randn(2, 2, 3, 3, requires_grad=training)

    def microseconds() -> float:
        function = imported_early if early else torchvision.ops.deform_conv2d
        timer = timeit.Timer(lambda: function(input, offset, weight, padding=1, mask=mask))
        timer.timeit(20)
        return timer.timeit(CALLS) / CALLS * 1e6

    stock, extra = [], []
    for _ in range(ROUNDS):
        stock.append(microseconds())
        with deform_compat.patched():
            extra.append(microseconds() - stock[-1])
    low, median, high = statistics.quantiles(extra, n=4)
    return f"stock {statistics.median(stock):.0f}, added {median:.0f} ({low:.0f} to {high:.0f})"


if __name__ == "__main__":
    for early in (False, True):
        for training in (False, True):
            name = "a name imported before patch()" if early else "torchvision.ops.deform_conv2d"
            print(f"{name}, {'with' if training else 'no'} grad: {added(training, early)}")
