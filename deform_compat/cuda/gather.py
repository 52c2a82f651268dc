"""What the aggregation and attention share. Their kernels gather samples and multiply no matrix."""

from abc import abstractmethod
from typing import ClassVar

from torch import Tensor

from deform_compat.cuda import launch
from deform_compat.cuda.backend import TritonBackend
from deform_compat.cuda.launch import Launch
from deform_compat.cuda.layout import vector_loadable
from deform_compat.cuda.sums import Sampled, SampledNames, Sums, summation_on, units_for
from deform_compat.cuda.tiling import Summation
from deform_compat.operators.base import CallT, Gradients, Wanted


class TritonGather(TritonBackend[CallT]):
    sampled_names: ClassVar[SampledNames]

    @abstractmethod
    def sampled(self, call: CallT) -> Sampled:
        """The call's tensors that have gradients."""

    @abstractmethod
    def operands(self, call: CallT) -> tuple[Tensor, ...]:
        """All the call's tensors, in the order and the layout that the kernels take."""

    @abstractmethod
    def forward_launch(self, call: CallT) -> Launch: ...

    @abstractmethod
    def backward_launch(self, call: CallT, summation: Summation) -> Launch: ...

    def forward(self, call: CallT) -> Tensor:
        output = call.input.new_empty(call.output_shape)
        operands = (*self.operands(call), output)
        launch.start(self.forward_launch(call), *operands)
        return output

    def backward(self, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        planned = self.backward_launch(call, summation_on(grad.device))
        sampled = self.sampled(call)
        flags = self.sampled_names.flags(wanted)
        units = units_for((grad, sampled.mask), terms=sampled.mask.numel())
        sums = Sums(sampled, flags, planned.tiling, units)
        launch.start(
            planned, vector_loadable(grad), *self.operands(call), tuple(sums.buffers), tuple(flags)
        )
        return dict(zip(self.sampled_names, sums.results()))
