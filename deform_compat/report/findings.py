"""What became of other people's modules and functions in this process."""

import sys

from deform_compat.names import SUPPLY, foreign
from deform_compat.process import modules
from deform_compat.settings import state
from deform_compat.settings.state import Settings

_NOT_SEEN = "left: we did not see it in time. Call `patch()` after it is defined"


def lines(settings: Settings) -> list[str]:
    found = {k: sorted(notes) or ["found, but never called"] for k, notes in state.findings.items()}
    unseen = "left: `fast` is off" if not settings.fast else _NOT_SEEN
    for name, module in list(sys.modules.items()):
        parent = sys.modules.get(name.rpartition(".")[0])
        if modules.is_supplied(module) and not modules.is_supplied(parent):
            found.setdefault(name, ["supplied"])
        for copy, _ in modules.attention_copies(modules.globals_of(module)):
            found.setdefault(copy, [unseen])
    for function, forward in () if settings.extensions else modules.callers_of_extensions():
        if not modules.calls_ours(forward):
            found.setdefault(modules.name_of(function), ["left: `extensions` is off"])
    return [f"{name}: {'; '.join(notes)}" for name, notes in found.items()]


def advice(settings: Settings) -> list[str]:
    """For when no call has arrived."""
    hints = {
        "extensions": "the model uses mmcv, DCNv2, DCNv3 or another extension",
        "fast": "it has deformable attention in PyTorch, as in transformers",
    }
    untried = [word for word in hints if not getattr(settings, word)]
    return [
        *[f"Try `{word}` if {hints[word]}." for word in untried],
        "If the model did run: a layer that is its own code must call our function itself.",
        "Child processes report for themselves. `deform-compat info` shows what is looked for.",
        *lines(settings),
    ]


def after_a_crash(settings: Settings, crash: BaseException) -> list[str]:
    """The model may never have run, so the only advice is for a crash that we can cure."""
    missing = (crash.name or "") if isinstance(crash, ImportError) else ""
    if not settings.extensions and any(row.matches(missing) for row in foreign(SUPPLY)):
        return [f"Try `extensions`, which supplies {missing}.", *lines(settings)]
    return lines(settings)
