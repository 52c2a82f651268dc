"""benchmarks/gpu.py, as far as it goes without a GPU."""

import pytest

from benchmarks import gpu
from tests.support.processes import run_python


def stand_in_report(stock, triton, rival="stock"):
    """Each layer's one figure stands for both its time and its scratch memory."""
    rows = [
        {"layer": layer, "pass": direction, "contender": name}
        | {"milliseconds": figure, "scratch_bytes": figure}
        for direction in ("forward", "forward+backward")
        for name, figures in ((rival, stock), ("triton", triton))
        for layer, figure in enumerate(figures)
    ]
    return {"layers": [{"name": layer} for layer in range(len(stock))], "rows": rows}


@pytest.mark.parametrize(
    ("triton", "first_line", "met"),
    [
        ([1, 1], "6 (target 2, met)", True),
        ([1, 4], "3 (target 2, met)", False),  # but not a quarter of the scratch memory
        ([4, 9], "1 (target 2, NOT MET)", False),
        ([1], "not measured (target 2, NOT MET)", False),  # triton declined a layer
    ],
)
def test_verdicts_are_geometric_means_over_every_layer(capsys, triton, first_line, met):
    assert gpu.print_verdicts("float16", stand_in_report([4, 9], triton)) == met
    assert capsys.readouterr().out.splitlines()[0].endswith(first_line)


def test_attention_is_compared_with_grid_sample(monkeypatch, capsys):
    def bench(*options):
        return stand_in_report([4, 9], [1, 1], "grid_sample" if "attention" in options else "stock")

    monkeypatch.setattr(gpu, "bench", bench)
    monkeypatch.setattr(gpu, "triton_reasons", lambda _: [])
    monkeypatch.setattr("sys.argv", ["gpu.py", "--only", "benchmark"])
    assert gpu.main() == 0
    assert "attention forward, times faster than grid_sample: 6\n" in capsys.readouterr().out


def test_it_fails_without_a_gpu():
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    result = run_python("benchmarks/gpu.py", env=hidden, check=False)
    assert result.returncode == 1
    assert "cannot run on cuda" in result.stderr
