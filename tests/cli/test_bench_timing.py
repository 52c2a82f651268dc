"""How ``bench`` turns its calls' times into one figure."""

import itertools

import pytest
import torch

from deform_compat.cli.benchmarking import timing


def test_a_contender_gets_its_best_call_and_not_its_median(monkeypatch):
    seconds = itertools.chain([0.09, 0.05, 0.01], itertools.repeat(0.05))
    monkeypatch.setattr(timing, "_time_once", lambda task, device: next(seconds))
    monkeypatch.setattr(timing, "_SECONDS_PER_TURN", 0)
    monkeypatch.setattr(timing, "_PAUSE", 0)
    found = timing.time_tasks({"only": print}, torch.device("cpu"))
    assert found["only"].milliseconds == pytest.approx(10)
