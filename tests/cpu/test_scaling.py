"""The kernel on a server: every thread has work, and none costs a copy of the image."""

import json
import signal
import sys

import pytest
import torch

import deform_compat
from deform_compat.cli.benchmarking.layers import MODELS
from deform_compat.cpu import aggregate, attention, gather_plan, library, plan
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import run
from tests.support.memory import training_scratch_bytes
from tests.support.processes import run_code

THREADS = 64


def evenness(sizes):
    """The mean share over the largest: how busy the threads are if each takes one part."""
    return sum(sizes) / len(sizes) / max(sizes)


def parts(length, count):
    return [length * (part + 1) // count - length * part // count for part in range(count)]


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize(
    ("channels", "size", "offset_groups"), [(64, 512, 1), (64, 240, 8), (256, 100, 1), (96, 128, 3)]
)
def test_one_image_of_a_convolution_splits_evenly(channels, size, offset_groups, vector_bytes):
    problem = plan.Problem(
        batch=1,
        channels=channels,
        outputs=channels,
        groups=1,
        offset_groups=offset_groups,
        taps=9,
        cells=(size + 3) * (size + 2),
        pixels=size * size,
        value_bytes=4,
        vector_bytes=vector_bytes,
        threads=THREADS,
    )
    forward = plan.forward_plan(problem)
    backward = plan.backward_plan(problem, may_mix_groups=False)
    vectors = problem.pixels // problem.wide_lanes
    assert forward.pixel_parts % THREADS == 0
    assert evenness(parts(vectors, forward.pixel_parts)) > 0.9

    chunks = channels // backward.chunk_channels
    groups = min(offset_groups, chunks)
    work = [
        some_vectors * some_chunks
        for some_vectors in parts(vectors, backward.pixel_parts)
        for some_groups in parts(groups, backward.group_parts)
        for some_chunks in parts(some_groups * chunks // groups, backward.cuts)
    ]
    assert len(work) <= THREADS
    assert sum(work) / THREADS / max(work) > 0.9


def encoder_shape():
    levels = MODELS["attention"]["deformable-detr-encoder"]["levels"]
    call = random_attention(batch=1, queries=None, levels=levels, heads=8, depth=1)
    return attention.BACKEND.shape_of(call)


def aggregation_shape(groups):
    call = random_aggregate(batch=1, channels=4, groups=groups, size=128)
    return aggregate.BACKEND.shape_of(call)


GATHER_SHAPES = {
    "1 group": lambda: aggregation_shape(groups=1),
    "4 groups": lambda: aggregation_shape(groups=4),
    "encoder": encoder_shape,
}


@pytest.mark.parametrize("layer", GATHER_SHAPES)
def test_one_image_of_the_other_operators_splits_evenly(layer):
    shape = GATHER_SHAPES[layer]()
    job = gather_plan.planned_job(shape, images=1, threads=THREADS)
    assert job.query_parts >= THREADS
    assert job.head_parts * job.bands == THREADS
    assert evenness(parts(shape.heads, job.head_parts)) == 1
    samples_per_pixel = torch.cat(
        [
            torch.full([level.height * level.width], len(level.taps) / (level.height * level.width))
            for level in shape.levels
        ]
    )
    bands = gather_plan.bands_of(shape.levels, job.bands)
    samples = [samples_per_pixel[band.first_pixel : band.end_pixel].sum() for band in bands]
    assert evenness(samples) > 0.95


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from Linux's /proc")
@pytest.mark.slow
def test_memory_does_not_grow_with_threads():
    """A copy of the image for each thread would add 62 times 16 MiB."""
    rises = {}
    for threads in (2, THREADS):
        code = f"""
            import json, sys, torch, deform_compat
            sys.path.insert(0, "benchmarks")
            import threads

            def peaks(name):
                return [cost.mib for cost in threads.measure(name, 256).values()]

            torch.set_num_threads({threads})
            print(json.dumps({{name: peaks(name) for name in threads.CALLS}}))
        """
        rises[threads] = json.loads(run_code(code, env={"MALLOC_MMAP_THRESHOLD_": "65536"}).stdout)
    for name, few in rises[2].items():
        for at_two, at_many in zip(few, rises[THREADS][name]):
            assert 16 <= at_many <= 1.25 * at_two + THREADS, name


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends a signal")
def test_a_signal_ends_a_call_between_two_items(use_threads, monkeypatch):
    """The handler raises as Ctrl-C's does. It must get in before the output is complete."""
    deform_compat.patch(backend="cpu")
    use_threads(1)
    call = random_conv(batch=1, in_channels=512, out_channels=512, kernel=5, padding=2, size=128)
    run_stage = library.Library.run
    outputs = []

    def interrupted(self, stage, job, dtype):
        if stage == "conv_forward":
            outputs.append(job.tensors["output"].fill_(float("nan")))
            signal.setitimer(signal.ITIMER_REAL, 0.01)
        run_stage(self, stage, job, dtype)

    monkeypatch.setattr(library.Library, "run", interrupted)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(call)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert outputs[0][..., -1, -1].isnan().all()


@pytest.mark.parametrize("threads", [2, 16, THREADS])
def test_a_large_volume_never_copies_its_offsets_gradient(threads):
    voxels = 160 * 256 * 256
    problem = plan.Problem(
        batch=1,
        channels=64,
        outputs=64,
        groups=1,
        offset_groups=1,
        taps=27,
        cells=voxels,
        pixels=voxels,
        value_bytes=4,
        vector_bytes=64,
        threads=threads,
        rank=3,
    )
    backward = plan.backward_plan(problem, may_mix_groups=False)
    assert (backward.cuts, backward.pixel_parts) == (1, threads)


@pytest.mark.parametrize("threads", [2, 16])
def test_a_volume_trains_in_less_than_half_the_offsets_memory(use_threads, threads):
    """A thread's own buffers take under a MiB, whatever the volume's size."""
    use_threads(threads)
    call = random_conv(4, 4, rank=3, batch=1, mask=False, size=(32, 96, 96))
    assert training_scratch_bytes(call, "cpu") <= call.offset.nbytes / 2
