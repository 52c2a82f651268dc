"""What became of other people's modules and functions in this process, and what to try."""

import re
import sys
import traceback
from collections.abc import Iterator

from deform_compat.names import EXTENSION_ENDINGS, row_for
from deform_compat.process import deformable_code, modules
from deform_compat.settings import state
from deform_compat.settings.state import Settings

_NOT_SEEN = "left: we did not see it in time. Call `patch()` after it is defined"
_TRY_CUDA_AS = "Try `cuda_as=auto`, which sends what a program asks of CUDA to another device."
# An underscore does not end a word, so an extension such as deform_conv_cuda is no match.
_SPEAKS_OF_CUDA = re.compile(
    r"\b(cuda|nvidia)\b|nccl|cannot access accelerator|dummy base class", flags=re.IGNORECASE
)


def lines(settings: Settings) -> list[str]:
    """One line for each module that we supplied, and each function that we took over or left."""
    outcomes = {}
    for name, notes in state.findings.items():
        outcomes[name] = "; ".join(sorted(notes)) if notes else "found, but never called"
    for name, outcome in _search_loaded_code(settings):
        outcomes.setdefault(name, outcome)
    return [f"{name}: {outcome}" for name, outcome in outcomes.items()]


def _search_loaded_code(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields each name of interest, with its outcome in case ``state.findings`` has none."""
    why_attention_was_left = _NOT_SEEN if settings.fast else "left: `fast` is off"
    for name, module in list(sys.modules.items()):
        package = sys.modules.get(name.rpartition(".")[0])
        if modules.is_supplied(module) and not modules.is_supplied(package):
            yield name, "supplied"
        for copy_name, _copy in deformable_code.attention_copies(modules.globals_of(module)):
            yield copy_name, why_attention_was_left
    if not settings.extensions:
        for function, forward in deformable_code.callers_of_extensions():
            if not deformable_code.calls_ours(forward):
                yield modules.name_of(function), "left: `extensions` is off"


def advice(settings: Settings) -> list[str]:
    """What to try when no call has reached us."""
    hints = []
    if not settings.extensions:
        hints.append("Try `extensions` if the model uses mmcv, DCNv2, DCNv3 or another extension.")
    if not settings.fast:
        hints.append("Try `fast` if it has deformable attention in PyTorch, as in transformers.")
    return [
        *hints,
        "If the model did run: a layer that is its own code must call our function itself.",
        "Child processes report for themselves. `deform-compat info` shows what is looked for.",
        *lines(settings),
    ]


def after_a_crash(settings: Settings, crash: BaseException) -> list[str]:
    """The model may never have run, so the only advice is for a crash that we can cure."""
    return [*cures_for(crash, settings), *lines(settings)]


def cures_for(crash: BaseException, settings: Settings) -> list[str]:
    """A line for the setting that is off and would have helped, if there is one."""
    if isinstance(crash, ImportError):
        hint = None if settings.extensions else _hint_for(crash)
        return [] if hint is None else [hint]
    if settings.cuda_as is None and _is_for_want_of_cuda(crash):
        return [_TRY_CUDA_AS]
    return []


def _is_for_want_of_cuda(crash: BaseException) -> bool:
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or cuda.is_initialized():
        return False
    # A bare ``assert`` has no message, and some of torch's own errors do not say what was wanted.
    (place,) = traceback.extract_tb(crash.__traceback__, limit=-1)
    is_in_torch_cuda = place.filename.startswith(cuda.__path__[0])
    return is_in_torch_cuda or _SPEAKS_OF_CUDA.search(f"{crash} {place.line}") is not None


def _hint_for(crash: ImportError) -> "str | None":
    if crash.name is not None and row_for(crash.name) is not None:
        return f"Try `extensions`, which supplies {crash.name}."
    # After ``from package import _C``, only the message has the missing name.
    for name in re.findall(r"'([\w.]+)'", str(crash)):
        if name.endswith(EXTENSION_ENDINGS):
            return f"Try `extensions`, which supplies {name} if its project has deformable kernels."
    return None
