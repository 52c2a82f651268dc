"""mmcv's own tests, with CUDA mapped to the CPU. As shipped, most return early without it."""

import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from recipes.comparison import clone, require

TESTS = (
    "test_deform_conv.py",
    "test_modulated_deform_conv.py",
    "test_ms_deformable_attn.py",
    "test_deform_roi_pool.py",
    "test_focal_loss.py",
)
# We lack the softmax focal loss, and finite differences over 1025 channels take minutes.
CHOSEN = "not softmax and not 1025"
TO_CPU = {
    r"torch\.cuda\.is_available\(\)": "True",
    r"not IS_CUDA_AVAILABLE": "False",
    r"autocast\(enabled=True\)": "torch.autocast('cpu', torch.float16)",
    r"\.cuda\(\)": ".cpu()",
    r"'cuda(:0)?'": "'cpu'",
}
# We take a batch that im2col_step does not divide, so that call must give the expected values.
REFUSAL = r"with pytest\.raises\(\s*AssertionError,\s*match='batch size must be divisible.*\):"

source = clone("mmcv")
if source is not None:
    for name in TESTS:
        command = ["git", "-C", source, "show", f"v{version('mmcv-lite')}:tests/test_ops/{name}"]
        text = subprocess.check_output(command, text=True)
        for pattern, replacement in TO_CPU.items():
            text = re.sub(pattern, replacement, text)
        Path(name).write_text(re.sub(REFUSAL, "if True:", text))
        command = [sys.executable, "-m", "pytest", "-q", name, "-k", CHOSEN]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        print(result.stdout)
        require(result.returncode == 0, f"{name}: {result.stdout.splitlines()[-1]}")
