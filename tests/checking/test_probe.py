"""First-use probes, with portable on a CPU as the back end under test."""

import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode

from deform_compat.checking.probe import probe
from deform_compat.operators.conv.samples import random_conv
from deform_compat.portable.conv import PortableConv

pytestmark = pytest.mark.usefixtures("_fresh_probes")


class Counted(PortableConv):
    def __init__(self, spoil=lambda output: output):
        self.spoil, self.runs = spoil, 0

    def forward(self, call):
        self.runs += 1
        return self.spoil(super().forward(call))


def ask(backend, key="key"):
    return probe(backend, torch.device("cpu"), key, "tiny calls", lambda: [random_conv()])


def test_many_threads_share_one_probe():
    backend, answers = Counted(), []
    threads = [threading.Thread(target=lambda: answers.append(ask(backend))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (answers, backend.runs) == ([[]] * 4, 1)


@pytest.mark.parametrize(
    ("spoil", "failure"),
    [
        (lambda output: output + 0.01, "output is off by"),
        (lambda output: output * float("nan"), "output is off by inf"),
        (lambda output: output[:1], "output is off by inf"),
        (lambda output: output[9], "IndexError"),
    ],
    ids=["inexact", "nan", "shape", "exception"],
)
def test_failures_are_remembered_and_warn_once_per_back_end(spoil, failure):
    backend = Counted(spoil)
    with pytest.warns(RuntimeWarning, match="failed its probe for tiny calls") as caught:
        answers = [ask(backend, key) for key in ("a", "b", "a")]
    assert all(failure in reason for (reason,) in answers)
    assert (len(caught), backend.runs) == (1, 2)


def test_fake_tensors_leave_no_verdict_behind():
    backend = Counted()
    with FakeTensorMode():
        (reason,) = ask(backend)
    assert "during graph capture" in reason
    assert ask(backend) == []
    with FakeTensorMode():
        assert ask(backend) == []
