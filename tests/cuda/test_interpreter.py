"""People set TRITON_INTERPRET=1 to debug kernels of their own. It reaches ours too."""

import pytest

from tests.cuda.support import needs_triton
from tests.support.processes import run_code


@needs_triton
@pytest.mark.slow
def test_the_kernels_are_right_in_the_interpreter_and_decline_bfloat16():
    run_code(
        """
        import os, torch, deform_compat
        from deform_compat.dispatch.routing import reasons
        from deform_compat.operators.aggregate.samples import random_aggregate
        from deform_compat.operators.attention.samples import random_attention
        from deform_compat.operators.conv.samples import random_conv
        from tests.support.calls import assert_matches_reference

        deform_compat.patch(backend="triton")
        tiny = {"batch": 1, "size": 3, "kernel": 1, "padding": 0}
        assert_matches_reference(random_conv(**tiny), "triton")
        assert_matches_reference(random_conv(**tiny, rank=3), "triton")
        assert_matches_reference(random_aggregate(**tiny), "triton")
        assert_matches_reference(random_attention(levels=[(2, 3)], points=2), "triton")

        in_bfloat16 = random_conv(dtype=torch.bfloat16)
        assert reasons("triton", in_bfloat16) == ["Triton's interpreter computes bfloat16 wrongly"]
        del os.environ["TRITON_INTERPRET"]
        assert reasons("triton", in_bfloat16)
        """,
        env={"TRITON_INTERPRET": "1"},
    )
