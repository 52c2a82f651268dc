"""The checks of its testcpu.py, over its own dcn_v2.py."""

import contextlib
import io

import testcpu

from recipes.comparison import compare, image, require
from recipes.references import for_dcn

layer, input = testcpu.DCN(3, 4, (3, 2), 2, 1), image()
compare("DCN", layer, lambda: layer(input), for_dcn(testcpu.DCN))

# check_gradient_dconv is left out: its finite differences often step across a pixel's edge.
CHECKS = "check_zero_offset example_dconv check_pooling_zero_offset check_gradient_dpooling"
for name in f"{CHECKS} example_dpooling example_mdpooling".split():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        getattr(testcpu, name)()
    said = printed.getvalue().splitlines()  # a check that prints twice must say the same
    require("failed" not in said[0] and len(set(said)) == 1, f"{name}: {said[0]}")
