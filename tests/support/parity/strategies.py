"""Arguments for the operators' random calls."""

from hypothesis import strategies as st


def _pairs(low, high, rank=2):
    return st.tuples(*[st.integers(low, high)] * rank)


@st.composite
def _windows(draw, rank=2):
    most = 2 if rank == 3 else 3
    kernel, dilation = draw(_pairs(1, most + 1, rank)), draw(_pairs(1, most, rank))
    padding = draw(_pairs(0, most, rank))
    smallest = [max(d * (k - 1) + 1 - 2 * p, 1) for k, d, p in zip(kernel, dilation, padding)]
    return {
        "kernel": kernel,
        "dilation": dilation,
        "padding": padding,
        "stride": draw(_pairs(1, 3, rank)),
        "size": tuple(
            low + extra
            for low, extra in zip(smallest, draw(_pairs(0, 3 if rank == 3 else 8, rank)))
        ),
        "batch": draw(st.integers(1, 3)),
        "spread": draw(st.sampled_from([2.0, 0.0, 0.5, 6.0])),
        "seed": draw(st.integers(0, 1000)),
    }


@st.composite
def convolutions(draw, rank=2):
    groups, offset_groups = draw(st.sampled_from([1, 2, 3])), draw(st.sampled_from([1, 2, 3, 4]))
    unit = groups * offset_groups if offset_groups % groups else offset_groups
    return {
        **draw(_windows(rank)),
        "groups": groups,
        "offset_groups": offset_groups,
        "in_channels": unit * draw(st.sampled_from([1, 2, 3] if rank == 3 else [1, 2, 3, 8, 17])),
        "out_channels": groups * draw(st.sampled_from([1, 2, 5, 16, 19])),
        "mask": draw(st.booleans()),
        "bias": draw(st.booleans()),
    }


@st.composite
def aggregations(draw):
    window, groups = draw(_windows()), draw(st.integers(1, 3))
    return {
        **window,
        "groups": groups,
        "channels": groups * draw(st.sampled_from([1, 3, 8, 16, 21, 32])),
        "offset_scale": draw(st.sampled_from([1.0, 2.0, 0.75])),
        "remove_center": window["kernel"] != (1, 1) and draw(st.booleans()),
    }


@st.composite
def attentions(draw):
    levels = draw(st.lists(_pairs(1, 9), min_size=1, max_size=4))
    counts = st.lists(st.integers(0, 9), min_size=len(levels), max_size=len(levels)).filter(any)
    return {
        "levels": levels,
        "points": draw(st.integers(1, 5) | counts),
        "batch": draw(st.integers(1, 3)),
        "queries": draw(st.sampled_from([7, None, 1, 40])),
        "heads": draw(st.integers(1, 4)),
        "depth": draw(st.sampled_from([1, 3, 8, 16, 21, 32])),
        "spread": draw(st.sampled_from([3.0, 0.5, 9.0])),
        "seed": draw(st.integers(0, 1000)),
    }
