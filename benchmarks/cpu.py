"""Times the CPU back ends beside conv2d, torchvision, ONNX Runtime and OpenVINO, in one run."""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import peers
import torch

from deform_compat.cli.benchmarking.layers import MODELS, OTHER
from deform_compat.cli.benchmarking.report import FORWARD, TRAINING, run_benchmark
from deform_compat.operators.conv import CONV


def summarise(report: dict[str, Any]) -> None:
    times = {(r["pass"], r["layer"], r["contender"]): r["milliseconds"] for r in report["rows"]}
    lead = {
        name: min(times[FORWARD, name, peer] for peer in peers.NAMES) / times[FORWARD, name, "cpu"]
        for name in (layer["name"] for layer in report["layers"])
    }
    closest = min(lead, key=lead.__getitem__)
    print(
        f"\ncpu is {statistics.geometric_mean(lead.values()):.2f}x as fast as the better peer, "
        f"and {lead[closest]:.2f}x where it is closest ({closest})"
    )
    for direction, means in report["geometric_means"].items():
        speed = {name: means["stock"] / means[name] for name in ("cpu", "portable")}
        print(f"{direction}: cpu is {speed['cpu']:.1f}x stock, portable {speed['portable']:.1f}x")
    spreads = [row["spread"] for row in report["rows"]]
    print(f"spread: median {statistics.median(spreads):.0%}, largest {max(spreads):.0%}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forward-only", action="store_true")
    parser.add_argument("--json", type=Path, help="write every measurement here")
    options = parser.parse_args()
    passes = [FORWARD] if options.forward_only else [FORWARD, TRAINING]
    print(peers.VERSIONS)
    reports = {}
    for name, layers in (("models", MODELS["conv"]), ("other", OTHER["conv"])):
        reports[name] = run_benchmark(
            CONV, layers, torch.device("cpu"), torch.float32, passes, sys.stdout, peers.peer_tasks
        )
        summarise(reports[name])
    if options.json:
        options.json.write_text(json.dumps(reports, indent=1))


if __name__ == "__main__":
    main()
