import pytest
import torch

import deform_compat
from deform_compat.core.device import Device
from deform_compat.dispatch import reporting
from deform_compat.operators.conv.samples import random_conv
from deform_compat.report import clocks, ledger, process, text
from tests.report.reports import rows
from tests.support.calls import run, run_with_gradients


@pytest.fixture(autouse=True)
def _reporting_without_a_word_at_exit(monkeypatch):
    monkeypatch.setattr(process, "note_first_call", lambda settle: None)
    monkeypatch.setattr(process, "arm", lambda *_: None)
    deform_compat.patch(report=True)
    yield
    ledger.layers.clear()


def report():
    return "\n".join(text.table(list(ledger.layers.values()), 1.0))


def test_a_few_sizes_of_a_layer_have_a_row_each():
    for height in (4, 5, 5):
        run(random_conv(batch=1, size=(height, 3), in_channels=2, out_channels=4))
    assert {row["shapes"]: row["calls"] for row in rows(report())} == {
        "1x2x4x3 -> 1x4x4x3": "1",
        "1x2x5x3 -> 1x4x5x3": "2",
    }


def test_ever_changing_sizes_share_a_row():
    for height in range(1, 41):
        run(random_conv(batch=1, size=(height, 3), in_channels=2, out_channels=4))
    (layer,) = ledger.layers.values()
    assert len(layer.by_shapes) == ledger.MOST_SHAPES
    assert layer.overflow.forward.calls == 40 - ledger.MOST_SHAPES
    assert [(r["shapes"], r["calls"]) for r in rows(report())] == [("1x2x*x3 -> 1x4x*x3", "40")]


def test_ever_changing_layers_fill_neither_memory_nor_the_screen(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_LAYERS", 30)
    for channels in range(1, 61):
        run(random_conv(batch=1, size=2, in_channels=1, out_channels=channels))
    assert len(ledger.layers) == 31
    assert report().startswith("60 deformable calls")
    assert len(rows(report())) == text.MOST_ROWS - 1
    assert "12 more rows" in report()


def test_every_note_is_shown():
    run(random_conv())
    (layer,) = ledger.layers.values()
    layer.notes = [f"note {number}" for number in range(30)]
    assert report().splitlines()[-30:] == layer.notes


def test_untimed_calls_go_by_their_size_and_not_by_the_first_call():
    tally = ledger.Tally()
    for size, seconds in ((10, 50.0), (10, 1.0), (30, None), (20, 2.0)):
        tally.count(size)
        if seconds:
            tally.add_time(size, seconds)
    assert tally.seconds == pytest.approx(56)


def test_a_call_in_a_captured_stream_is_counted_but_not_timed(monkeypatch):
    monkeypatch.setattr(Device, "is_capturing_launches", lambda _: True)
    assert reporting.start(random_conv(device="meta"), "triton", None, backward=False) is None
    assert [(r["calls"], r["forward"], r["backward"]) for r in rows(report())] == [("1", "?", "-")]
    assert report().startswith("1 deformable call\n")


def test_a_block_with_other_settings_stays_in_the_report():
    with deform_compat.patched(backend="portable"):
        run(random_conv())
    assert [row["backend"] for row in rows(report())] == ["portable"]


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.compile is too young")
def test_a_compiled_graph_counts_when_it_runs_and_not_when_it_is_traced():
    function = torch.compile(deform_compat.deform_conv2d, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        run_with_gradients(random_conv(), function)
    (layer,) = ledger.layers.values()
    (tallies,) = layer.by_shapes.values()
    assert [(tally.calls, tally.timed) for tally in tallies] == [(2, 2), (2, 2)]


def test_nothing_is_timed_when_it_is_off(monkeypatch):
    deform_compat.patch()
    monkeypatch.delattr(clocks, "start")
    run(random_conv())
    assert not ledger.layers
