"""Times whole models on the CPU with patch(fast=True) and without, in turns. Linux.

Weights are random, with offsets of a few pixels. The last three models are read from clones named
BiRefNet, BasicSR and ProPainter in --clones, each prepared as its recipe says.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from memory import peak_rise
from torch import Tensor, nn

import deform_compat
from deform_compat.cli.benchmarking.report import environment

Built = tuple[nn.Module, Callable[[], Tensor]]
TURNS = 2


def from_transformers(name: str, size: tuple[int, int], output: str, backbone: str = "") -> Built:
    import transformers

    options = {}
    if backbone:
        options["backbone_config"] = getattr(transformers, backbone)(
            out_indices=[1, 2, 3, 4] if backbone == "SwinConfig" else [2, 3, 4]
        )
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**options))
    image = torch.randn(1, 3, *size)
    return model, lambda: model(pixel_values=image)[output]


def deformable_detr() -> Built:
    return from_transformers("DeformableDetr", (800, 1066), "last_hidden_state", "ResNetConfig")


def mask2former() -> Built:
    output = "transformer_decoder_last_hidden_state"
    return from_transformers("Mask2Former", (800, 800), output, "SwinConfig")


def rt_detr() -> Built:
    return from_transformers("RTDetr", (640, 640), "last_hidden_state")


def birefnet() -> Built:
    from models.birefnet import BiRefNet

    model, image = BiRefNet(bb_pretrained=False), torch.randn(1, 3, 1024, 1024)
    return model, lambda: model(image)[-1]


def edvr() -> Built:
    from basicsr.archs.edvr_arch import EDVR

    model, frames = EDVR(), torch.rand(4, 5, 3, 64, 64)
    return model, lambda: model(frames)


def propainter() -> Built:
    from model.propainter import InpaintGenerator

    model, frames = InpaintGenerator(), torch.rand(1, 5, 3, 240, 432)
    flows, masks = [torch.randn(1, 4, 2, 240, 432)] * 2, (frames[:, :, :1] > 0.9).float()
    return model, lambda: model(frames, flows, masks, masks, 5)


class Case(NamedTuple):
    name: str
    build: Callable[[], Built]
    training: bool = False
    clone: str = ""


CASES = (
    Case("Deformable-DETR, 800x1066", deformable_detr),
    Case("Deformable-DETR, 800x1066, training", deformable_detr, training=True),
    Case("Mask2Former, 800x800", mask2former),
    Case("RT-DETR, 640x640", rt_detr),
    Case("BiRefNet, 1024x1024", birefnet, clone="BiRefNet"),
    Case("EDVR-M, 4 clips of 64x64, training", edvr, training=True, clone="BasicSR"),
    Case("ProPainter, 5 frames of 240x432", propainter, clone="ProPainter"),
)


def with_offsets(model: nn.Module) -> nn.Module:
    """New layers start with no offsets, or with regular ones."""
    for name, parameter in model.named_parameters():
        if "offset" in name and parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter)
    return model


def measure(case: Case, clones: Path) -> dict[str, Any]:
    """For a fresh process."""
    if case.clone:
        os.chdir(clones / case.clone)
        sys.path.insert(0, os.getcwd())
    torch.manual_seed(0)
    model, forward = case.build()
    with_offsets(model).train(case.training)

    def step() -> None:
        with torch.set_grad_enabled(case.training):
            output = forward()
            if case.training:
                output.square().mean().backward()
                model.zero_grad()

    turns: dict[str, list[tuple[float, float]]] = {"unpatched": [], "fast": []}
    for side in [*turns] * TURNS:
        deform_compat.patch(fast=True) if side == "fast" else deform_compat.unpatch()
        ctypes.CDLL(None).malloc_trim(0)  # or the last turn's memory would hide this one's
        start = time.perf_counter()
        mib = peak_rise(step)[0]
        turns[side].append((time.perf_counter() - start, mib))
    assert set(deform_compat.stats()) == {"cpu"}, deform_compat.stats()
    best = {
        side: {"seconds": min(found)[0], "mib": min(mib for _, mib in found)}
        for side, found in turns.items()
    }
    return {
        "model": case.name,
        "gain": best["unpatched"]["seconds"] / best["fast"]["seconds"],
        **best,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the models whose names hold one of these")
    parser.add_argument("--clones", type=Path, default=Path())
    parser.add_argument("--json", type=Path, help="write every measurement here, for chart.py")
    options = parser.parse_args()
    rows, clones = [], options.clones.resolve()
    for case in CASES:
        if not any(name in case.name for name in options.names or [""]):
            continue
        if case.clone and not (clones / case.clone).is_dir():
            print(f"{case.name:38} skipped: {clones / case.clone} is missing")
            continue
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows.append(row := pool.apply(measure, (case, clones)))
        sides = [
            "{} {seconds:6.2f} s {mib:6.0f} MiB".format(side, **row[side])
            for side in ("unpatched", "fast")
        ]
        print(f"{case.name:38}", *sides, f"{row['gain']:.2f} times faster", sep="  ", flush=True)
    if options.json:
        setting = environment(torch.device("cpu"), torch.float32)
        options.json.write_text(json.dumps({"environment": setting, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
