"""``torch.cuda``'s own functions: the target's of the same name, or else a stand-in."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable

from torch import Tensor

from deform_compat.cuda_as import stand_ins, target
from deform_compat.cuda_as.wrappers import InstanceTest, Original, Redirect

_STATE_OF_NO_SCALING = {
    "scale": 1.0,
    # With torch's defaults for the rest, a checkpoint can be taken up again on a GPU.
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "_growth_tracker": 0,
}


def own_or(name: str, stand_in: Callable[..., object]) -> Redirect:
    def redirect(original: Original, /, *args: object, **kwargs: object) -> object:
        own = target.current().own(name)
        if own is None:
            return stand_in(*args, **kwargs)
        call = inspect.signature(original).bind(*args, **kwargs)
        if "device" in call.signature.parameters:
            _translate_device(call.arguments)
        return own(*call.args, **call.kwargs)

    return redirect


def _translate_device(arguments: dict[str, object]) -> None:
    found = target.current()
    asked = arguments.get("device")
    means_the_current_one = asked is None and found.follows_index
    if found.is_one_of_several and not means_the_current_one:
        arguments["device"] = found.instead_of(asked)
    else:
        arguments.pop("device", None)  # The functions of a lone device may have no such parameter.


def is_own_or(name: str, stand_in: type) -> InstanceTest:
    def is_instance(instance: object, original: type) -> bool:
        own = target.current().own(name)
        return isinstance(instance, own if isinstance(own, type) else stand_in)

    return is_instance


def is_available(original: Original, /) -> bool:
    target.current()  # If the device is absent, the program must not go on quietly without it.
    return True


def device_count(original: Original, /) -> object:
    found = target.current()
    own = found.own("device_count")
    if own is not None and found.follows_index:
        return own()
    # Under torchrun, programs check that each rank of the machine has a device. They all share one.
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def fork_rng(
    original: Original, /, devices: Iterable[object] | None = None, *args: object, **kwargs: object
) -> object:
    """torch saves the CPU's state in any case, and the states of the devices that are listed."""
    if devices is None or "device_type" in kwargs:
        return original(devices, *args, **kwargs)
    found = target.current()
    if found.own("get_rng_state") is None:
        return original([], *args, **kwargs)
    own_devices = [found.instead_of(device) for device in devices]
    return original(own_devices, *args, device_type=found.type, **kwargs)


def state_of_scaler(original: Original, scaler: object, /) -> object:
    """One that has switched itself off has no state, but training loops log its scale."""
    return original(scaler) or dict(_STATE_OF_NO_SCALING)


def record_stream(original: Original, tensor: Tensor, /, s: object) -> None:
    """The parameter has torch's name for it."""
    is_real = not isinstance(s, stand_ins.Stream)
    if is_real:
        original(tensor, s)
