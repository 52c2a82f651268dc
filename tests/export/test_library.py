"""Our kernel inside ONNX Runtime, held to the reference."""

import ctypes
import functools
import io
import itertools
import math
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given

from deform_compat.checking import reference
from deform_compat.checking.comparison import relative_error
from deform_compat.cpu import builds
from deform_compat.dispatch import path
from deform_compat.dispatch.routing import load_backend
from deform_compat.export import as_functions, onnxruntime_library
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.calls import by_name
from tests.export import sessions
from tests.export.onnx_files import WITHOUT_DYNAMO, onnx, onnxruntime
from tests.support.calls import tolerance
from tests.support.parity.strategies import aggregations, attentions

pytestmark = pytest.mark.filterwarnings("ignore")
each_operator = pytest.mark.parametrize(
    "operator", [ATTENTION, AGGREGATE], ids=lambda one: one.short_name
)
OLDEST = Path(__file__).parents[2] / ".venv-onnxruntime" / "bin" / "python"  # dev.py makes it.


@pytest.fixture(autouse=True)
def _sanitized_library(monkeypatch):
    """tests/cpu/sanitize.py has built one in that folder."""
    if folder := os.environ.get("KERNEL_UNDER_TEST"):
        monkeypatch.setattr(builds, "__file__", str(Path(folder, "builds.py")))


def carried(tensor):
    """NumPy has no bfloat16, so the graph gets float32 and converts it."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def feed_of(call):
    return {name: carried(tensor).numpy() for name, tensor in by_name(call).items()}


def file_of(call):
    """The call alone, with all its free axes dynamic."""
    operator = call.operator

    class Layer(torch.nn.Module):
        def forward(self, *given):
            tensors = [tensor.to(like.dtype) for tensor, like in zip(given, call.tensors)]
            options = operator.options_of(call)
            return carried(path.run(operator, operator.tensors_type(*tensors), options))

    file = io.BytesIO()
    axes = {name: {a: f"{name}{a}" for a in free} for name, free in operator.free_axes.items()}
    names = {"input_names": list(operator.names), "dynamic_axes": axes}
    with as_functions():
        tensors = tuple(map(carried, call.tensors))
        torch.onnx.export(Layer(), tensors, file, opset_version=17, **names, **WITHOUT_DYNAMO)
    return file.getvalue()


def spoilt(call, name, values):
    """With those values spread over one of its tensors."""
    tensor = getattr(call, name).clone()
    places = torch.linspace(0, tensor.numel() - 1, len(values)).long()
    tensor.view(-1)[places] = torch.tensor(values).to(tensor.dtype)
    return call._replace(**{name: tensor})


def drawn(strategy):
    found = []

    @given(strategy)
    def draw(options):
        found.append(options)

    draw()
    return found


def unusual_calls(operator):
    """Values that are not finite, and half types."""
    wild = [math.nan, math.inf, -math.inf, 3e38, -(2.0**31), math.nan]
    call = operator.sample()
    for name, tensor in by_name(call).items():
        if tensor.is_floating_point():
            one = spoilt(call, name, wild if name in ("locations", "offset") else [math.nan] * 3)
            yield one
            if operator is ATTENTION:
                yield one._replace(skips_nan=True)
    for half in (torch.float16, torch.bfloat16):
        yield operator.sample(dtype=half)
        yield operator.sample(dtype=half, offset_dtype=torch.float32)


EDGES = {
    ATTENTION: [
        {"levels": [(3, 4), (0, 5), (2, 2)]},
        {"heads": 16, "depth": 16, "points": 2},
        {"heads": 2, "depth": 80, "points": 8, "queries": 999},
    ],
    AGGREGATE: [
        {"size": (1, 2), "kernel": 5, "padding": 2},
        {"size": 2, "kernel": 3, "stride": 2, "padding": 0},
        {"batch": 1, "size": (65536, 1), "stride": (3449, 1)},
        {"channels": 320, "groups": 4, "size": 31, "offset_scale": 2.0},
    ],
}


@functools.cache
def parity_jobs(operator):
    """(call, file) for the layers of ``check`` and of the parity suite."""
    strategy = attentions() if operator is ATTENTION else aggregations()
    layers = [*operator.cases.values(), *EDGES[operator], *drawn(strategy)]
    calls = [*[operator.sample(**options) for options in layers], *unusual_calls(operator)]
    return [(call, file_of(call)) for call in calls]


def assert_right(call, output):
    found = torch.from_numpy(output).to(call.input.dtype)
    allowed = tolerance(call, load_backend(call.operator, "cpu").rounding(call))
    assert relative_error(found, reference.expected_output(call)) <= allowed


def node_name(operator):
    return f"Deform{operator.short_name.title()}_0"


def run_in(python, jobs, folder, **variables):
    """Runs them in a process that has not loaded torch. A job that fails gives its error's text."""
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    command = [python, sessions.__file__, folder / "jobs", folder / "results"]
    subprocess.run(command, check=True, env={**os.environ, **variables})
    return pickle.loads((folder / "results").read_bytes())


@pytest.fixture(params=["1.17", "installed"])
def python(request):
    """One that has that release of ONNX Runtime."""
    if request.param == "installed":
        return sys.executable
    if not OLDEST.exists():
        pytest.skip("ONNX Runtime 1.17 needs Python 3.12 or older, and `dev.py exports`")
    ask = [OLDEST, "-c", "import onnxruntime; print(onnxruntime.__version__)"]
    assert subprocess.check_output(ask, text=True).startswith("1.17.")
    return OLDEST


@each_operator
def test_our_kernel_runs_the_node_and_a_stock_session_runs_its_body(operator):
    call = operator.sample()
    file = file_of(call)
    wild = spoilt(operator.sample(batch=3, seed=1), operator.names[-2], [math.nan, math.inf])
    for one in (call, wild):
        for path_given, nodes in [(onnxruntime_library(), [node_name(operator)]), (None, [])]:
            output, ran = sessions.run(file, feed_of(one), path_given)
            assert ran == nodes
            assert_right(one, output)


@pytest.mark.exports
@each_operator
@pytest.mark.parametrize("instruction_set", ["default", "avx2", "avx512"])
def test_the_library_matches_the_reference(operator, python, instruction_set, tmp_path):
    cases = parity_jobs(operator)
    jobs = [(file, feed_of(call), onnxruntime_library()) for call, file in cases]
    results = run_in(python, jobs, tmp_path, ATEN_CPU_CAPABILITY=instruction_set)
    assert len(results) > 25
    assert sum(np.isnan(result[0]).any() for result in results) >= 3
    for (call, _), (output, ran) in zip(cases, results):
        assert ran == [node_name(operator)]
        assert_right(call, output)


@pytest.mark.exports
@each_operator
def test_the_same_files_match_it_without_the_library(operator, python, tmp_path):
    cases = parity_jobs(operator)
    results = run_in(python, [(file, feed_of(call)) for call, file in cases], tmp_path)
    for (call, _), (output, ran) in zip(cases, results):
        assert ran == []
        assert_right(call, output)


@each_operator
def test_a_float64_node_runs_its_body_beside_the_library(operator):
    call = operator.sample(dtype=torch.float64)
    output, ran = sessions.run(file_of(call), feed_of(call), onnxruntime_library())
    assert ran == []
    assert_right(call, output)


@each_operator
def test_a_float16_node_runs(operator):
    call = operator.sample(dtype=torch.float16)
    file = file_of(call)
    for path_given in (onnxruntime_library(), None):
        assert_right(call, sessions.run(file, feed_of(call), path_given)[0])


def without_shapes(file):
    """So that the runtime itself refuses no size, and each reaches the library."""
    model = onnx.load_from_string(file)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    return model


def session_with_library(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # An error is raised too.
    options.register_custom_ops_library(onnxruntime_library())
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def misfits(call):
    feed = feed_of(call)
    for name, array in feed.items():
        for axis in range(array.ndim):
            yield {**feed, name: np.take(array, [0], axis)}
            yield {**feed, name: np.concatenate([array, array], axis)}
        for wrong in (array[0], array[None], array[None, None], array.ravel()):
            yield {**feed, name: wrong}
    if call.operator is ATTENTION:
        for first_levels in ([(70, 90), (4, 5)], [(-7, -9), (4, 5)], [(2**32, 2**32), (83, 1)]):
            yield {**feed, "spatial_shapes": np.array([*first_levels, (2, 3)])}


@each_operator
def test_sizes_that_do_not_fit_give_an_error(operator):
    call = operator.sample()
    session = session_with_library(without_shapes(file_of(call)))
    for feed in misfits(call):
        with pytest.raises(Exception, match=r"deform_(compat|attention|aggregate): "):
            session.run(None, feed)
    assert_right(call, session.run(None, feed_of(call))[0])


@each_operator
def test_a_damaged_attribute_gives_an_error(operator):
    call = operator.sample()
    file = file_of(call)
    count = len(onnx.load_from_string(file).functions[0].attribute)
    for place, value in itertools.product(range(count), (-1, 2**62, None)):
        model = onnx.load_from_string(file)
        (node,) = [node for node in model.graph.node if node.domain]
        attribute = node.attribute[place]
        if value is None:
            node.attribute.remove(attribute)
        elif attribute.ints:
            attribute.ints[0] = value
        elif attribute.type == attribute.FLOAT:
            attribute.f = math.copysign(math.inf, value)
        else:
            attribute.i = value
        with pytest.raises(Exception, match=r"(?i)attribute"):
            session_with_library(model)


@each_operator
def test_an_empty_batch_gives_an_empty_output(operator):
    empty = operator.sample(batch=0)
    output, _ = sessions.run(file_of(operator.sample()), feed_of(empty), onnxruntime_library())
    assert output.shape == empty.output_shape


def test_the_bits_do_not_depend_on_the_threads():
    call = ATTENTION.sample(queries=700, heads=8, depth=32)
    run = functools.partial(sessions.run, file_of(call), feed_of(call), onnxruntime_library())
    with ThreadPoolExecutor(3) as pool:
        alone, *shared = [output for output, _ in pool.map(run, (1, 2, 7))]
    assert all(np.array_equal(output, alone) for output in shared)


def test_it_picks_the_instruction_set_that_torch_allows(monkeypatch):
    ask = ctypes.CDLL(onnxruntime_library()).deform_compat_instruction_set
    ask.restype = ctypes.c_char_p
    widest = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    assert ask().decode() == (widest or "baseline")
    if os.name != "nt":  # There, the library's C runtime has its own copy of the environment.
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
        assert ask().decode() == ("avx2" if widest else "baseline")
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
        assert ask().decode() == "baseline"


def test_an_install_without_the_kernel_says_so(monkeypatch):
    monkeypatch.setattr(builds, "ONNXRUNTIME", "absent")
    with pytest.raises(FileNotFoundError, match="was not built"):
        onnxruntime_library()
