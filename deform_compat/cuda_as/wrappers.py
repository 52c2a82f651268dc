"""The objects that take the place of torch's, and pass for them.

A wrapper is equal to its original, and has the same hash. torch, torchvision and others keep sets
of functions, some filled before the patch and some after it. With plain functions for wrappers,
``with torch.device("meta")`` would silently do nothing, and ``Image.to`` would lose its type.

A program may keep a wrapper, as in ``from torch import zeros``. So each lives for good, and passes
every call on while the setting is off.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any, cast

from torch._C import _is_torch_function_mode_enabled as _are_modes_on
from torch.overrides import handle_torch_function

from deform_compat.cuda_as import callers
from deform_compat.cuda_as.callers import Caller

Original = Callable[..., Any]  # One of torch's functions or classes.
Redirect = Callable[..., object]  # It takes the original, and then the caller's arguments.
InstanceTest = Callable[[object, type], bool]  # It takes an object and the original class.

_MAY_BE_DERIVED_FROM = 1 << 10  # Python's flag Py_TPFLAGS_BASETYPE.


class Wrapper:
    """Stands for the function, the method or the class at ``path``.

    Attributes:
        public: what the program sees, which is the wrapper itself or a class around it.
        redirect: what the calls go to. None passes them on to the original.
    """

    def __init__(
        self, path: str, original: Original, least_caller: Caller, is_instance: InstanceTest | None
    ) -> None:
        functools.update_wrapper(self, original)
        # Such as ``__code__``. A ``__getattr__`` would do too, but would slow every call down.
        for name in set(dir(original)) - set(dir(Wrapper)) - set(vars(self)):
            setattr(self, name, getattr(original, name))
        self.is_built_in = inspect.isbuiltin(original)  # It is false for a method of a tensor.
        self.is_method = hasattr(original, "__get__")
        self.path = path
        self.name = path.rpartition(".")[2]
        self.original = original
        self.least_caller = least_caller
        self.serves_all = least_caller is Caller.TORCH
        self.redirect: Redirect | None = None
        self.public = _class_around(self, is_instance) if isinstance(original, type) else self

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        # This runs for every ``torch.zeros``, so the caller is looked at only where it matters.
        if self.redirect is None or not (self.serves_all or self.serves(sys._getframe(1))):
            return self.original(*args, **kwargs)
        if self.is_built_in and _are_modes_on():
            return self.redirect(self._call_the_modes, *args, **kwargs)
        return self.redirect(self.original, *args, **kwargs)

    def _call_the_modes(self, /, *args: object, **kwargs: object) -> object:
        """The original would name itself to them, and ``torch.export`` asks ``is torch.tensor``."""
        return handle_torch_function(self, (*args, *kwargs.values()), *args, **kwargs)

    def serves(self, caller: FrameType) -> bool:
        return callers.kind_of(caller, self.name) >= self.least_caller

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None or not self.is_method:
            return self
        return MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """``isinstance`` reads this. Dynamo looks only a function up in its tables."""
        return type(self.original)

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce_ex__(self, protocol: object) -> tuple[object, tuple[str]]:
        """The pickle has only torch's name, so it loads without this package."""
        return pkgutil.resolve_name, (self.path,)


def _class_around(wrapper: Wrapper, is_instance: InstanceTest | None) -> type:
    """What stands for a class. It must be one too, since programs derive from it.

    ``is_instance`` says what else counts as an instance, for the callers that are redirected.
    """
    original = cast(type, wrapper.original)
    base = original if original.__flags__ & _MAY_BE_DERIVED_FROM else object
    base_metaclass: Any = type(base)

    # A class that the program derives from ours gets this metaclass too, and must behave as ever.
    class PassesForTheOriginal(base_metaclass):  # type: ignore[misc]
        def __call__(cls, /, *args: object, **kwargs: object) -> object:
            if cls is not ours:
                return super().__call__(*args, **kwargs)
            if wrapper.redirect is None or not wrapper.serves(sys._getframe(1)):
                return original(*args, **kwargs)
            return wrapper.redirect(original, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            if cls is not ours:
                return bool(super().__instancecheck__(instance))
            if isinstance(instance, original):
                return True
            if is_instance is None or wrapper.redirect is None:
                return False
            return wrapper.serves(sys._getframe(1)) and is_instance(instance, original)

        def __subclasscheck__(cls, subclass: type) -> bool:
            if cls is not ours:
                return bool(super().__subclasscheck__(subclass))
            # An abstract base asks each of its subclasses, so ``issubclass`` would come back here.
            return original in subclass.__mro__

        def __eq__(cls, other: object) -> bool:
            return other is cls or (cls is ours and other is original)

        def __hash__(cls) -> int:
            return hash(original) if cls is ours else id(cls)

        def __getattr__(cls, name: str) -> object:
            return getattr(original, name)  # Such as a tensor type's dtype.

    ours: Any = None  # The methods above may run while the class is being made.
    namespace = {"__module__": wrapper.path.rpartition(".")[0], "__doc__": original.__doc__}
    ours = PassesForTheOriginal(original.__name__, (base,), namespace)
    return cast(type, ours)
