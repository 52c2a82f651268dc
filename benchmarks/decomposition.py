"""Times the exported decomposition in ONNX Runtime, beside that of other checkouts.

python benchmarks/decomposition.py [checkout ...]
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import timeit
import warnings
from pathlib import Path

import numpy
import onnxruntime

ROUNDS = 31
LAYERS = {  # name: channels, side, groups
    "conv, 4 channels at 128x128": (4, 128, 1),
    "conv, 64 channels at 64x64": (64, 64, 1),
    "conv, 64 channels in 8 offset groups at 64x64": (64, 64, 8),
    "conv, 256 channels at 32x32": (256, 32, 1),
    "aggregate, 64 channels in 4 groups at 56x56": (64, 56, 4),
    "aggregate, 256 channels in 16 groups at 14x14": (256, 14, 16),
}


def export(checkout: str, folder: Path, dynamo: bool) -> None:
    """In a process of its own, which imports the package from that checkout."""
    sys.path.insert(0, checkout)
    import torch
    import torchvision

    import deform_compat

    class Aggregation(torch.nn.Module):
        def __init__(self, groups):
            super().__init__()
            self.options = {"kernel_size": 3, "padding": 1, "groups": groups}

        def forward(self, input, offset, mask):
            return deform_compat.deform_aggregate(input, offset, mask, **self.options)

    assert Path(deform_compat.__file__).is_relative_to(checkout)
    deform_compat.patch()
    warnings.simplefilter("ignore")
    for number, (name, (channels, side, groups)) in enumerate(LAYERS.items()):
        torch.manual_seed(0)
        tensors = [torch.randn(1, n, side, side) for n in (channels, 18 * groups, 9 * groups)]
        if name.startswith("conv"):
            layer = torchvision.ops.DeformConv2d(channels, channels, 3, padding=1)
        else:
            layer, tensors = Aggregation(groups), [t.permute(0, 2, 3, 1) for t in tensors]
        file = str(folder / f"{number}.onnx")
        torch.onnx.export(
            layer.eval(), tuple(tensors), file, opset_version=18, dynamo=dynamo, verbose=False
        )


def milliseconds(files: list[Path]) -> list[float]:
    """The files take turns, and must agree."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # it would slow the next
    sessions = [onnxruntime.InferenceSession(str(file), options) for file in files]
    random = numpy.random.default_rng(0)
    feed = {i.name: random.standard_normal(i.shape, "float32") for i in sessions[0].get_inputs()}
    runs = [lambda session=session: session.run(None, feed)[0] for session in sessions]
    for run in runs:
        numpy.testing.assert_allclose(run(), runs[0](), atol=1e-3)
    rounds = [[timeit.timeit(run, number=1) * 1e3 for run in runs] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", help="others to time beside this one")
    parser.add_argument("--legacy", action="store_true", help="export with dynamo=False")
    arguments = parser.parse_args()
    checkouts = [str(Path(p).resolve()) for p in (Path(__file__).parents[1], *arguments.checkouts)]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in checkouts]
        with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
            jobs = [(*pair, not arguments.legacy) for pair in zip(checkouts, folders)]
            pool.starmap(export, jobs, chunksize=1)
        print(f"ONNX Runtime {onnxruntime.__version__}: this checkout, then the others over it")
        for number, name in enumerate(LAYERS):
            ours, *others = milliseconds([folder / f"{number}.onnx" for folder in folders])
            print(f"{name}: {ours:.1f} ms", *[f"{other / ours:.2f}x" for other in others])


if __name__ == "__main__":
    main()
