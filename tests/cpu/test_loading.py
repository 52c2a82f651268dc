"""Which library is loaded, and what happens on a platform that no test has run on."""

import shutil
import warnings

import pytest
import torch

import deform_compat
from deform_compat.cpu import builds, library, threads
from deform_compat.dispatch.routing import load_backend, serves
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.base import OPERATORS
from deform_compat.operators.conv import CONV, CONV1D, CONV3D
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import (
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.forgetting import forget_probes

SERVED = [operator for operator in OPERATORS.values() if serves(operator, "cpu")]


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """Holds a sound baseline build, on a processor that would prefer two others."""
    shutil.copy(library.usable_builds()["baseline"], tmp_path)
    monkeypatch.setattr(library, "_FOLDER", tmp_path)
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    deform_compat.patch(fast=True)
    return tmp_path


@pytest.fixture
def sources(monkeypatch, tmp_path):
    monkeypatch.setattr(builds, "SOURCES", shutil.copytree(builds.SOURCES, tmp_path / "kernel"))
    return builds.SOURCES


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(library, "_IS_TESTED", False)
    deform_compat.patch(fast=True)
    forget_probes()
    yield
    forget_probes()


def assert_portable_takes_over(reason):
    call = random_conv()
    assert reason in run(call, deform_compat.explain).declined["cpu"][0]
    assert_matches_reference(call, "portable")


def test_a_damaged_library_gives_way_to_a_narrower_one(folder):
    for build in ("avx512", "avx2"):
        (folder / builds.file_name(build)).write_bytes(b"damaged")
    assert_matches_reference(random_conv(), "cpu")


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "was not built"), (b"damaged", "does not load")]
)
def test_portable_takes_over_without_a_kernel(folder, content, reason):
    (folder / builds.file_name("baseline")).unlink()
    if content:
        (folder / builds.file_name("avx2")).write_bytes(content)
    assert_portable_takes_over(reason)


@pytest.mark.parametrize("name", ["kernel.cpp", "vector.h", "new.h"])
def test_a_library_built_from_other_source_is_refused(folder, sources, name):
    with open(sources / name, "a") as file:
        file.write("// changed\n")
    assert_portable_takes_over("built from another version of the source")


def test_line_endings_and_stray_files_are_not_other_source(folder, sources):
    for path in builds.source_files():
        path.write_bytes(b"".join(line + b"\r\n" for line in path.read_bytes().splitlines()))
    (sources / "vector.h.orig").write_text("left by an editor")
    assert_matches_reference(random_conv(), "cpu")


def test_a_frozen_application_needs_no_source(folder, sources):
    shutil.rmtree(sources)
    assert_matches_reference(random_conv(), "cpu")


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
def test_torchs_pool_is_found():
    assert threads.pool_entry()


@pytest.mark.parametrize("operator", SERVED, ids=lambda operator: operator.name)
def test_threads_of_its_own_give_the_same_as_torchs_pool(use_threads, monkeypatch, operator):
    use_threads(3)
    deform_compat.patch(fast=True)
    call = operator.sample(**operator.typical)
    with ran_on("cpu", 2):
        on_the_pool = run_with_gradients(call)
        monkeypatch.setattr(library, "pool_entry", lambda: None)
        assert_same_bits(run_with_gradients(call), on_the_pool)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("operator", SERVED, ids=lambda operator: operator.name)
def test_a_sound_kernel_passes_its_probe_unnoticed(untested, operator, dtype):
    call = operator.sample(dtype=dtype)
    rng_state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_matches_reference(call, "cpu")
    assert torch.equal(torch.get_rng_state(), rng_state)


def assert_a_wrong_kernel_is_caught(monkeypatch, operator):
    probed = CONV if operator is CONV1D else operator  # A line runs on the image's kernel.
    backend = load_backend(probed, "cpu")
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda call: 1.01 * forward(call))
    with pytest.warns(RuntimeWarning, match=f"failed its probe for {probed.name} in float32"):
        assert_matches_reference(operator.sample(), "portable")


@pytest.mark.parametrize("operator", SERVED, ids=lambda operator: operator.name)
def test_a_wrong_kernel_fails_its_probe(untested, monkeypatch, operator):
    assert_a_wrong_kernel_is_caught(monkeypatch, operator)


@pytest.mark.parametrize(
    ("sound", "wrong"), [(CONV, CONV3D), (AGGREGATE, ATTENTION)], ids=lambda one: one.short_name
)
def test_one_operator_does_not_vouch_for_another(untested, monkeypatch, sound, wrong):
    assert_matches_reference(sound.sample(), "cpu")
    assert_a_wrong_kernel_is_caught(monkeypatch, wrong)
