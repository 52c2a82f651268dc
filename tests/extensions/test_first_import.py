"""Under ``DEFORM_COMPAT=extensions``, each module can be a script's first import."""

import importlib.util
import os

import pytest

from tests.support.processes import ROOT, run_code, slow

CONV = "ones(1, 2, 3, 3)"
USES = {
    "mmcv._ext": f"from mmcv.ops import DeformConv2dPack; DeformConv2dPack(2, 2, 3)({CONV})",
    "dcn_v2": f"dcn_v2.DCN(2, 2, 3, 1, 1)({CONV})",
    "_ext": "x = ones(1, 1, 1, 1); _ext.dcn_v2_forward("
    "x, x, ones(1), ones(1, 2, 1, 1), x, 1, 1, 1, 1, 0, 0, 1, 1, 1)",
    "DCNv3": "x = ones(1, 1, 1, 1); DCNv3.dcnv3_forward("
    "x, ones(1, 1, 1, 2), x, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1.0, 256)",
    "DCNv4": "DCNv4.DCNv4()(ones(1, 4, 64))",
}


@pytest.mark.parametrize("name", [name if name == "DCNv3" else slow(name) for name in USES])
def test_with_the_variables_other_settings_in_force(name, tmp_path):
    if name == "mmcv._ext" and importlib.util.find_spec("mmcv") is None:
        pytest.skip("mmcv-lite is not installed")
    # The checkout's .pth file takes effect only in a site directory.
    (tmp_path / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(ROOT)!r})")
    path = os.pathsep.join([str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH", "")])
    result = run_code(
        f"""
        import {name}
        from torch import ones
        {USES[name]}
        import deform_compat
        from deform_compat.settings import state
        print(deform_compat.stats(), state.settings.verify)
        """,
        env={"DEFORM_COMPAT": "extensions,backend=portable,verify", "PYTHONPATH": path},
    )
    assert result.stdout.strip() == "{'portable': 1} True"
