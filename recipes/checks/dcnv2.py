"""The checks of its testcpu.py, over its own dcn_v2.py."""

import contextlib
import io

import testcpu

from recipes.comparison import compare, image, require
from recipes.references import for_dcn

layer = testcpu.DCN(3, 4, (3, 2), 2, 1)
input = image()
compare("DCN", layer, lambda: layer(input), for_dcn(testcpu.DCN))

# check_gradient_dconv is left out: its finite differences often step across a pixel's edge.
CHECKS = (
    testcpu.check_zero_offset,
    testcpu.example_dconv,
    testcpu.check_pooling_zero_offset,
    testcpu.check_gradient_dpooling,
    testcpu.example_dpooling,
    testcpu.example_mdpooling,
)
for check in CHECKS:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        check()
    said, *said_later = printed.getvalue().splitlines()
    is_consistent = all(line == said for line in said_later)
    require("failed" not in said and is_consistent, f"{check.__name__}: {said}")
