"""Keeps torchvision's operator out of traces and exported programs, under ``force_decomposition``.

A model may call that operator by a name that it imported long ago, and ``patch()`` may be off. All
such calls pass through torch's object for the operator. So that object gets a subclass with another
``__call__``, for as long as a block is open in any thread.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from deform_compat.core.torch_state import is_exporting
from deform_compat.dispatch.export_choices import is_forced
from deform_compat.export.decomposition import decomposed
from deform_compat.export.node_calls import Target, targets


def intercept(undo: ExitStack) -> None:
    for target in targets():
        if target.is_torchvisions:
            _intercept(target.overload, target, undo)
            _intercept(target.overload.overloadpacket, target, undo)


def _intercept(callee: Any, target: Target, undo: ExitStack) -> None:
    usual = type(callee)

    def call(self: object, /, *arguments: object, **keywords: object) -> object:
        # The ONNX exporters decompose it later, unless the user has a translation of their own.
        if not is_forced() or not is_exporting() or torch.onnx.is_in_onnx_export():
            return usual.__call__(self, *arguments, **keywords)
        named = dict(zip(target.parameters, arguments), **keywords)
        in_order = [named[name] for name in target.parameters]
        return decomposed(target.read(in_order), check_sizes=True)

    callee.__class__ = type(usual.__name__, (usual,), {"__call__": call})
    undo.callback(setattr, callee, "__class__", usual)
