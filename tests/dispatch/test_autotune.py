"""The measured choice, between portable and a stand-in kernel whose time each test sets."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import deform_compat
from deform_compat.core.device import device_named
from deform_compat.dispatch import autotune, path
from deform_compat.dispatch.request import make_request
from deform_compat.native.conv import BACKEND as NATIVE
from deform_compat.native.torchvision_op import BACKWARD, FORWARD
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.call import ConvOptions
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from deform_compat.portable.conv import BACKEND as PORTABLE
from tests.cuda.support import deterministic_mode
from tests.support.calls import (
    as_leaves,
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.stand_ins import device

pytestmark = [pytest.mark.stand_in("gadget"), pytest.mark.filterwarnings("error:deform_compat")]
SLOW = 10_000


@pytest.fixture
def kernels(torchvision_kernels):
    deform_compat.patch(fast=True)
    return torchvision_kernels("cuda")


@pytest.fixture
def slow(kernels):
    kernels.cost[FORWARD] = SLOW
    return kernels


def layer(**options):
    return random_conv(device="gadget", **options)


def explain(call):
    return run(call, deform_compat.explain)


def exhausted(*_):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize(("cost", "winner"), [(1, "native"), (SLOW, "portable")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_quicker_one_wins_and_is_kept(kernels, cost, winner, dtype):
    kernels.cost[FORWARD] = cost
    assert_matches_reference(layer(dtype=dtype), winner)
    kernels.launches.clear()
    kernels.cost[FORWARD] = SLOW + 1 - cost
    call = layer(dtype=dtype, seed=1)
    grad = random_grad(call)
    device.events.clear()
    with ran_on(winner):
        run_with_gradients(call, grad=grad)
    assert kernels.launches == [FORWARD, BACKWARD] * (winner == "native")
    assert not +device.events


def test_explain_shows_the_times_and_never_measures(slow):
    assert (explain(layer()).backend, explain(layer()).times) == ("native", None)
    assert slow.launches == []
    run(layer())
    route = explain(layer())
    assert (route.backend, list(route.times)) == ("portable", ["portable", "native"])
    assert route.times["native"] == pytest.approx(SLOW, abs=5)
    assert "runs on portable\n  portable took " in str(route)
    assert "native took at least 1000" in str(route)


def test_training_counts_the_backward(kernels):
    kernels.cost[BACKWARD] = SLOW
    with ran_on("native"):
        run(layer())
    assert_matches_reference(layer(), "portable")


def test_a_backward_without_its_forward_is_timed_alone(slow):
    call = layer()
    request = make_request(CONV, call.tensors, ConvOptions(1, 1, 1, zero_edge=True, fast=True))
    for _ in range(2):
        slow.launches.clear()
        path.gradients(request, random_grad(call), ["input"])
    assert slow.launches == [BACKWARD]


def test_compilation_is_left_out(kernels):
    compiled = set()

    def compile_once(operator):
        device.clock.advance(SLOW * (operator not in compiled))
        compiled.add(operator)

    kernels.before_launch = compile_once
    assert_matches_reference(layer(), "native")


def test_a_hopeless_candidate_is_cut_short(kernels, monkeypatch):
    explain(as_leaves(layer()))
    assert PORTABLE.reasons(layer()._replace(training=True)) == []
    runs, forward = [], PORTABLE.forward
    monkeypatch.setattr(PORTABLE, "forward", lambda call: runs.append(1) or forward(call))
    monkeypatch.setattr(PORTABLE, "backward", lambda *_: pytest.fail("it ran the backward"))
    assert_matches_reference(layer(), "native")
    assert len(runs) == 2  # one that may compile, and one that is timed


def test_many_sizes_settle_after_a_few_trials(slow):
    trials = 0
    for side in range(12, 25):
        slow.launches.clear()
        with ran_on("portable"):
            run(layer(size=(side, side + 3)))
        trials += bool(slow.launches)
    assert trials == 2


@pytest.mark.parametrize(
    "other",
    [{"out_channels": 9}, {"mask": False}, {"dilation": 2, "padding": 2}, {"dtype": torch.half}],
    ids=str,
)
def test_another_layer_has_its_own_trial(slow, other):
    run(layer())
    slow.cost[FORWARD] = 1
    with ran_on("native"):
        run(layer(**other))
    with ran_on("portable"):
        run(layer())


@pytest.mark.parametrize("where", [FORWARD, BACKWARD])
def test_running_out_of_memory_only_loses(kernels, where):
    kernels.before_launch = lambda operator: operator == where and exhausted()
    assert_matches_reference(layer(), "portable")
    assert "native failed or ran out of memory" in str(explain(as_leaves(layer())))


def test_any_other_failure_loses_with_a_warning(kernels):
    kernels.before_launch = lambda operator: 1 / 0
    with pytest.warns(RuntimeWarning, match="native failed in autotuning.*ZeroDivisionError"):
        assert_matches_reference(layer(), "portable")


def test_if_all_run_out_of_memory_the_user_hears_and_nothing_is_kept(slow, monkeypatch):
    assert PORTABLE.reasons(layer()) == []
    with monkeypatch.context() as full:
        full.setattr(PORTABLE, "forward", exhausted)
        full.setattr(slow, "before_launch", exhausted)
        with pytest.raises(RuntimeError, match="out of memory"):
            run(layer())
    with ran_on("portable"):
        run(layer())


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.usefixtures("_fresh_probes")
def test_a_trial_leaves_no_trace(slow, reentrant):
    def function(*arguments):
        if reentrant is None:
            return deform_compat.deform_conv2d(*arguments)
        return checkpoint(deform_compat.deform_conv2d, *arguments, use_reentrant=reentrant)

    call = layer()
    before, random_state = [t.cpu() for t in call.tensors], torch.get_rng_state()
    with ran_on("portable", 1 if reentrant is None else 2):
        first = run_with_gradients(call, function)
    assert slow.launches
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_same_bits([t.cpu() for t in call.tensors], before)
    deform_compat.patch(backend="portable")
    assert_same_bits(first, run_with_gradients(call))


def test_a_captured_graph_takes_the_fixed_order_or_an_earlier_winner(slow, monkeypatch):
    def captured(backend):
        slow.launches.clear()
        with monkeypatch.context() as capturing, ran_on(backend):
            capturing.setattr(torch.gadget, "is_current_stream_capturing", lambda: True)
            run(layer())
        return slow.launches

    assert captured("native") == [FORWARD]
    run(layer())
    assert captured("portable") == []


def test_a_compiled_graph_measures_when_it_runs(slow):
    compiled = torch.compile(deform_compat.deform_conv2d, backend="aot_eager")
    assert_matches_reference(layer(), "portable", compiled)


def test_deterministic_mode_takes_the_fixed_order_even_after_a_trial(slow):
    for _ in range(2):
        slow.launches.clear()
        with deterministic_mode(), ran_on("native"):
            run(layer())
        assert slow.launches == [FORWARD]
        with ran_on("portable"):
            run(layer())


@pytest.mark.parametrize("settings", [{}, {"fast": True, "backend": "native"}], ids=str)
def test_a_bare_patch_and_a_forced_back_end_never_measure(slow, settings):
    run(layer())
    slow.launches.clear()
    deform_compat.patch(**settings)
    with ran_on("native", 2):
        run(layer())
        run(layer(out_channels=3))
    assert slow.launches == [FORWARD] * 2


def test_one_candidate_needs_no_trial_until_another_arrives(torchvision_kernels):
    deform_compat.patch(fast=True)
    run(layer())
    assert explain(layer()).times is None
    torchvision_kernels("cuda")
    with ran_on("native"):
        run(layer())
    assert list(explain(layer()).times) == ["native", "portable"]


@pytest.fixture
def _routes_are_remembered(monkeypatch):
    """As they are on CUDA."""
    monkeypatch.setattr(device_named("gadget"), "conditions", lambda like: ())


@pytest.mark.usefixtures("_routes_are_remembered")
def test_a_call_is_timed_once_there_is_memory_for_a_trial(slow, monkeypatch):
    with monkeypatch.context() as short, ran_on("native", 3):
        short.setattr(autotune, "_time", exhausted)
        for _ in range(3):
            run(layer())
    with ran_on("portable"):
        run(layer())


def test_trials_that_keep_failing_are_given_up(slow, monkeypatch):
    trials = []
    monkeypatch.setattr(autotune, "_time", lambda *_: trials.append(1) or exhausted())
    with ran_on("native", 10):
        for _ in range(10):
            run(layer())
    assert len(trials) == 4 * len(["native", "portable"])


@pytest.mark.usefixtures("_routes_are_remembered")
def test_what_had_to_wait_during_a_capture_happens_after_it(slow, monkeypatch):
    with monkeypatch.context() as capturing, ran_on("native", 3):
        capturing.setattr(torch.gadget, "is_current_stream_capturing", lambda: True)
        for _ in range(3):
            run(layer())
    with ran_on("portable"):
        run(layer())


@pytest.mark.usefixtures("_routes_are_remembered")
def test_a_remembered_route_follows_warn_only(kernels, monkeypatch):
    def reasons(call):
        return [] if torch.is_deterministic_algorithms_warn_only_enabled() else ["it is random"]

    monkeypatch.setattr(NATIVE, "reasons", reasons)
    for warn_only, backend in [(True, "native"), (False, "portable"), (True, "native")]:
        with deterministic_mode(warn_only), ran_on(backend, 3):
            for _ in range(3):
                run(layer())


def test_threads_share_one_trial(slow):
    call = layer()
    threads = [threading.Thread(target=run, args=(call,)) for _ in range(4)]
    with ran_on("portable", 4):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert slow.launches == [FORWARD] * 4  # one to compile, and three that are timed
