"""A copy of attention that someone has edited does all that it does without us."""

import warnings
from contextlib import contextmanager, nullcontext
from importlib import import_module
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import deform_compat
from deform_compat.operators.attention.samples import random_attention
from deform_compat.report import findings
from deform_compat.settings import state
from tests.extensions.helpers import fast_backend
from tests.rebinding.editable import as_the_script, attention_copy
from tests.rebinding.helpers import CALL, left_alone, usual
from tests.support.calls import as_leaves, assert_same_bits, ran_on

pytestmark = pytest.mark.filterwarnings("error:deform_compat")

_AS_FLOAT = "value, locations, weights = value.float(), locations.float(), weights.float()"
_TRY = "try: out = out.clamp(-1, 1)\n    except Exception: pass"
# Each with a part of the report's reason.
EDITS = {
    "scales by its points": ({"after": "out = out * (4 / P)"}, "a product of its own"),
    "scales by its channels": ({"after": "out = out * (32 / D)"}, "a step of its own"),
    "adds next to nothing": ({"after": "out = out + 1e-30"}, "a sum of its own"),
    "clamps its weights": ({"before": "weights = weights.clamp(max=1)"}, "uses `clamp`"),
    "clamps far out": ({"inside": "grid = torch.clamp(grid, -50, 50)"}, "calls `torch.clamp`"),
    "guards against NaN": ({"after": "out = torch.nan_to_num(out)"}, "`torch.nan_to_num`"),
    "checks for NaN": ({"before": "assert not value.isnan().any()"}, "uses `isnan`"),
    "drops out": ({"before": "weights = F.dropout(weights, 0.1)"}, "calls `F.dropout`"),
    "stops a gradient": ({"inside": "grid = grid.detach()"}, "uses `detach`"),
    "hooks a gradient": (
        {"after": "out.requires_grad and out.register_hook(abs)"},
        "requires_grad",
    ),
    "moves its samples": ({"grids": "2 * locations - 0.999999"}, "moves its locations"),
    "swaps x and y": ({"inside": "grid = torch.stack(grid.unbind(3)[::-1], 3)"}, "somewhere else"),
    "swaps the sides": ({"inside": "image = image.transpose(2, 3)"}, "something else than a level"),
    "misreads a map": ({"inside": "image = image.reshape(N * M, D, w, h)"}, "in another way"),
    "shares one level's points": (
        {"inside": "grid = grids[:, :, :, 0].transpose(1, 2).flatten(0, 1)"},
        "a product of its own",
    ),
    "drops a point": (
        {"total": "(torch.cat(found, -1) * weights)[..., 1:].sum(-1)"},
        "its result is not",
    ),
    "counts twice": ({"after": "out = out + out"}, "its result is not"),
    "has channels first": ({"after": "out = out.transpose(1, 2)"}, "its result is not"),
    "returns more": ({"after": "out = out, weights"}, "its result is not"),
    "keeps 300 queries": ({"after": "out = out[:, :300]"}, "only a part of a tensor"),
    "differs for many queries": ({"after": "out = -out if Q > 900 else out"}, "depends on a size"),
    "differs for one image": ({"after": "out = -out if N == 1 else out"}, "depends on a size"),
    "differs on a small map": ({"inside": "image = image * (min(h, w) > 1)"}, "depends on a size"),
    "pads with the border": ({"sampling": "padding_mode='border', align_corners=False"}, "options"),
    "aligns the corners": ({"sampling": "align_corners=True"}, "other options"),
    "reads a flag": (
        {"top": "FLAG = 'zeros'", "sampling": "padding_mode=FLAG, align_corners=False"},
        "reads `FLAG`",
    ),
    "reads a dtype from a flag": (
        {"top": "DTYPE = torch.float32", "after": "out = out.to(DTYPE)"},
        "reads `DTYPE`",
    ),
    "reads its own attribute": (
        {"after": "out = -out if getattr(attend, 'flag', 0) else out"},
        "calls `getattr`",
    ),
    "reads the environment": (
        {"top": "import os", "after": "out = -out if 'NEGATE' in os.environ else out"},
        "reads `os`",
    ),
    "imports its settings": ({"before": "import os"}, "imports `os`"),
    "reads torch's state": (
        {"after": "out = out if torch.is_grad_enabled() else -out"},
        "calls `torch.is_grad_enabled`",
    ),
    "records its locations": ({"top": "SEEN = []", "before": "SEEN.append(locations)"}, "`SEEN`"),
    "records in a default": ({"options": ", seen=[]", "before": "seen.append(N)"}, "of `seen`"),
    "counts its calls": ({"top": "SEEN = 0", "before": "global SEEN; SEEN += 1"}, "stores"),
    "marks its argument": ({"before": "value.was_seen = True"}, "stores"),
    "prints": ({"before": "print(end='')"}, "calls `print`"),
    "writes into its locations": (
        {"before": "locations *= 2; locations -= 1", "grids": "locations"},
        "in place",
    ),
    "hides an edit in a try": ({"after": _TRY}, "a `try`"),
    "hides an edit in a helper": (
        {"top": "def tidy(x): return x.relu()", "after": "out = tidy(out)"},
        "uses `relu` of a tensor (line 5: `def tidy",
    ),
    "computes in float64": ({"after": "out = out.to(torch.float64)"}, "a dtype of its own"),
}
# Edits that change nothing, or nothing for some calls. The second is for the property test.
REWORDINGS = {
    "nothing": {},
    "centres first": {"grids": "(locations - 0.5) * 2.0"},
    "joins by cat": {"total": "torch.sum(weights * torch.cat(found, dim=3), dim=3)"},
    "adds the levels up": {
        "total": "sum((a * b).sum(3) for a, b in zip(found, weights.split(P, -1)))"
    },
    "sums two axes": {
        "total": "(torch.stack(found, 3) * weights.unflatten(3, (L, P))).sum((3, 4), True)"
    },
    "infers a size": {"inside": "image = image.flatten(2).view(-1, D, int(h), w)"},
    "asks for lists": {
        "before": "if isinstance(value_spatial_shapes, torch.Tensor): "
        "value_spatial_shapes = value_spatial_shapes.tolist()"
    },
    "checks its shapes": {"before": "assert weights.shape == (N, Q, M, L, P) and value.dim() == 4"},
    "names the sampler": {
        "top": "from torch.nn.functional import grid_sample as read",
        "sampler": "read",
    },
    "has an unused option": {"options": ", im2col_step=64, name='attention'"},
}
FOR_SOME_CALLS = {
    "computes in float32": {"before": _AS_FLOAT},
    "differs for 8 points": {"after": "out = -out if P == 8 else out"},
    "differs for one level": {"after": "out = out.tanh() if L == 1 else out"},
    "differs for float64": {"after": "out = out * 2 if out.dtype == torch.float64 else out"},
}


def effects_of(text, calls, fast):
    """All that a program could see of these calls, and how many of them came to us."""
    seen = []
    with as_the_script(text) as script:
        scope = deform_compat.patched(fast=True) if fast else nullcontext()
        with scope, warnings.catch_warnings():
            before = sum(deform_compat.stats().values())
            torch.manual_seed(0)
            for call, needs_grad in calls:
                seen.append(_effects_of_one(script, call, needs_grad))
                script.FLAG, script.DTYPE, script.attend.flag = "border", torch.float64, True
            served = sum(deform_compat.stats().values()) - before
        records = getattr(script, "SEEN", ()), script.attend.__defaults__ or ()
    lengths = [len(one) if isinstance(one, list) else 0 for one in records[1]]
    return (seen, records[0], lengths, torch.rand(1)), served


def _effects_of_one(script, call, needs_grad):
    leaves = [
        t.clone().requires_grad_(needs_grad) for t in (call.value, call.locations, call.weights)
    ]
    value, locations, weights = [leaf.clone() for leaf in leaves]
    by_level = [t.unflatten(3, (len(call.points), -1)) for t in (locations, weights)]
    try:
        with torch.set_grad_enabled(needs_grad):
            result = script.attend(value, call.spatial_shapes, *by_level)
    except (AssertionError, RuntimeError) as error:
        return [type(error) is AssertionError]
    if needs_grad and isinstance(result, torch.Tensor):
        result.sin().sum().backward()
    return [result, locations, [leaf.grad for leaf in leaves], hasattr(value, "was_seen")]


def odd_calls():
    """Past what a small trial would see: NaN, large weights, far samples and many queries."""
    odd = random_attention(batch=1, queries=901, points=8, levels=[(3, 4), (1, 2)], spread=200)
    odd.locations[0, 0, 0, 0] = torch.nan
    return [(CALL, True), (odd._replace(weights=odd.weights * 3), False), (CALL, False)]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_kept_and_the_report_says_why(name, monkeypatch):
    (edit, reason), calls = EDITS[name], odd_calls()
    monkeypatch.setattr(state, "findings", {})
    expected, _ = effects_of(attention_copy(**edit), calls, fast=False)
    found, served = effects_of(attention_copy(**edit), calls, fast=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert served == 0
    (line,) = [line for line in findings.lines(state.settings) if line.startswith("__main__")]
    assert ": left: " in line
    assert reason in line


@pytest.mark.parametrize("name", REWORDINGS)
def test_the_same_arithmetic_in_other_words_is_served(name):
    text, calls = attention_copy(**REWORDINGS[name]), [(CALL, True), (CALL, False)]
    found, served = effects_of(text, calls, fast=True)
    torch.testing.assert_close(found, effects_of(text, calls, fast=False)[0], rtol=1e-4, atol=1e-4)
    assert served == 2


def test_a_copy_that_computes_in_float32_is_left_the_calls_where_that_matters():
    text, half = attention_copy(before=_AS_FLOAT), random_attention(dtype=torch.bfloat16)
    found, served = effects_of(text, [(half, True)], fast=True)
    torch.testing.assert_close(found, effects_of(text, [(half, True)], False)[0], rtol=0, atol=0)
    assert (found[0][0][0].dtype, served) == (torch.float32, 0)
    assert effects_of(text, [(CALL, True)], fast=True)[1] == 1


def _merged(edits):
    """Statements follow one another. Of two expressions for one place, the last is taken."""
    merged = {}
    separators = {"top": "\n", "before": "\n    ", "after": "\n    ", "inside": "\n        "}
    for place, text in (item for edit in edits for item in edit.items()):
        earlier = merged[place] + separators[place] if place in merged.keys() & separators else ""
        merged[place] = earlier + text
    return merged


_SHAPE_CHANGERS = ("returns more", "counts its calls")  # which other edits cannot follow
_FIXED = [edit for name, (edit, _) in EDITS.items() if name not in _SHAPE_CHANGERS]
_NUMBERS = st.sampled_from([-1, 0, 0.5, 1, 2, 3, 4, 8, 1 + 1e-3])
_SIZES = st.sampled_from(["N", "Q", "M", "D", "L", "P", "S"])
_DRAWN = st.one_of(
    st.builds(lambda a, b: {"grids": f"{a} * locations - {b}"}, _NUMBERS, _NUMBERS),
    st.builds(lambda x, n: {"after": f"out = out * 2 if {x} == {n} else out"}, _SIZES, _NUMBERS),
    st.builds(lambda x, n: {"after": f"out = out * ({n} / {x})"}, _SIZES, _NUMBERS),
    st.builds(
        lambda name, order: {"before": f"{name} = {name}.transpose{order}.reshape({name}.shape)"},
        st.sampled_from(["value", "locations", "weights"]),
        st.tuples(st.integers(0, 3), st.integers(0, 3)),
    ),
    st.builds(
        lambda k: {"before": f"weights = torch.cat([weights[..., {k}:], weights[..., :{k}]], -1)"},
        st.integers(0, 4),
    ),
)
_HARMLESS = st.sampled_from([*REWORDINGS.values(), *FOR_SOME_CALLS.values()])
_CALLS = st.builds(
    random_attention,
    batch=st.integers(1, 3),
    queries=st.integers(1, 4),
    heads=st.integers(1, 3),
    depth=st.integers(1, 4),
    points=st.sampled_from([1, 2, 4, 8]),
    levels=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)


def test_any_edits_give_the_unpatched_results():
    counts = {"served": 0, "left": 0}

    @settings(max_examples=200)
    @given(
        st.lists(st.one_of(_HARMLESS, _DRAWN, st.sampled_from(_FIXED)), min_size=1, max_size=3),
        st.lists(st.tuples(_CALLS, st.booleans()), min_size=1, max_size=3),
    )
    def check(edits, calls):
        text = attention_copy(**_merged(edits))
        found, served = effects_of(text, calls, fast=True)
        expected, _ = effects_of(text, calls, fast=False)
        bound = 1e-4 if served else 0
        torch.testing.assert_close(found, expected, rtol=bound, atol=bound, equal_nan=True)
        counts["served" if served else "left"] += 1

    check()
    assert min(counts.values()) >= 20


def _negating(x, negate):
    return -x


def _doubled(image, grid, align_corners):
    return 2 * torch.grid_sampler(image, grid, 0, 0, align_corners)


HELPER = {
    "top": "def tidy(x, negate=False): return -x if negate else x",
    "after": "out = tidy(out)",
}
LATER_CHANGES = {
    "a helper is replaced": lambda module: mock.patch.object(module, "tidy", torch.neg),
    "torch's sampler is replaced": lambda _: mock.patch.object(functional, "grid_sample", _doubled),
    "a built-in is shadowed": lambda module: mock.patch.object(
        module, "enumerate", lambda rows: list(enumerate(rows))[::-1], create=True
    ),
    "a helper is reloaded": lambda module: _with(module.tidy, "__code__", _negating.__code__),
    "a helper's default is changed": lambda module: _with(module.tidy, "__defaults__", (True,)),
}


@contextmanager
def _with(function, part, value):
    """mock would delete it afterwards."""
    before = getattr(function, part)
    setattr(function, part, value)
    yield
    setattr(function, part, before)


@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_change_after_it_was_served_takes_effect(plant, change):
    module = import_module(plant("net.py", attention_copy(**HELPER)))
    with LATER_CHANGES[change](module):
        expected = module.attend(*usual())
    deform_compat.patch(fast=True)
    for _ in range(2):
        with ran_on(fast_backend(CALL)):
            assert not torch.allclose(module.attend(*usual()), expected, atol=1e-3)
        with LATER_CHANGES[change](module), left_alone():
            assert_same_bits(module.attend(*usual()), expected)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its torch.compile cannot trace the adapter")
@pytest.mark.parametrize("change", ["a helper is replaced", "torch's sampler is replaced"])
def test_so_it_does_in_a_compiled_graph(plant, change):
    module = import_module(plant(f"net_{len(change)}.py", attention_copy(**HELPER)))
    with LATER_CHANGES[change](module):
        expected = module.attend(*usual())
    deform_compat.patch(fast=True)
    torch._dynamo.reset()
    compiled = torch.compile(lambda *x: module.attend(*x), backend="eager", fullgraph=True)
    with ran_on(fast_backend(CALL)):
        compiled(*usual())
    with LATER_CHANGES[change](module), left_alone():
        assert_same_bits(compiled(*usual()), expected)


def test_code_that_a_reload_gave_it_outlasts_the_undo(plant):
    deform_compat.patch(fast=True)
    function = import_module(plant("net.py", attention_copy())).attend
    function.__code__ = (lambda value, shapes, locations, weights: "new").__code__
    deform_compat.unpatch()
    assert function(*usual()) == "new"


def test_options_that_never_repeat_are_not_proved_for_ever(plant, monkeypatch):
    monkeypatch.setattr("deform_compat.rebinding.proof.verdict._MOST_OUTLINES", 2)
    deform_compat.patch(fast=True)
    function = import_module(plant("net.py", attention_copy(options=", name=''"))).attend
    with ran_on(fast_backend(CALL), 2):
        for step in range(4):
            function(*usual(), f"step {step}")
    assert "its options change with every call" in str(findings.lines(state.settings))


def test_the_caller_may_go_on_to_change_its_locations(plant):
    """As a plot does that scales them to pixels, behind autograd's back."""
    function = import_module(plant("net.py", attention_copy())).attend

    def gradients():
        call = as_leaves(CALL)
        value, levels, locations, weights = usual(call)
        output = function(value, levels, locations := locations + 0, weights)
        locations.data *= 640
        locations += 1
        return torch.autograd.grad(output.sin().sum(), [call.value, call.locations, call.weights])

    expected = gradients()
    deform_compat.patch(fast=True)
    with ran_on(fast_backend(CALL)):
        torch.testing.assert_close(gradients(), expected, rtol=1e-4, atol=1e-4)
