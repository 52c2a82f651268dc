"""Settings as text, such as ``fast,verify``: in the variable, the marker and the commands."""

from deform_compat.startup.names import BACKENDS
from deform_compat.startup.state import Settings

ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off")
FLAGS = ("fast", "verify", "extensions", "report")


class Words:
    """What a text asks for. Words that make no sense are left out, and named in ``complaint``."""

    def __init__(self, text: str) -> None:
        words = _split(text)
        backends = [word for word in words if "=" in word and word in _backend_words()]
        unknown = [word for word in words if word not in (*ON, *OFF, *FLAGS, *backends)]
        faults = [f"unknown word {word!r}" for word in unknown]
        if len(backends) > 1:
            faults.append(f"more than one back end ({', '.join(backends)})")
            backends = []

        self.complaint = f"{', '.join(faults)}. {valid_words()}" if faults else None
        self.is_silent = len(words) == len(unknown)  # it says neither on nor off
        self.settings: Settings | None = None
        if not self.is_silent and not any(word in OFF for word in words):
            backend = backends[0].partition("=")[2] if backends else None
            self.settings = Settings(backend=backend, **{flag: flag in words for flag in FLAGS})


def spelled(settings: "Settings | None") -> str:
    """The shortest text that gives these settings."""
    if settings is None:
        return "0"
    words = [flag for flag in FLAGS if getattr(settings, flag)]
    if settings.backend:
        words.append(f"backend={settings.backend}")
    return ",".join(words) or "1"


def valid_words() -> str:
    return f"Valid words: {', '.join((*ON, *OFF, *FLAGS, *_backend_words()))}"


def _backend_words() -> "list[str]":
    return [f"backend={name}" for name in BACKENDS]


def _split(text: str) -> "list[str]":
    for separator in ";\"'":  # Windows keeps the quotes of `set NAME="fast"`
        text = text.replace(separator, ",")
    text = "=".join(part.strip() for part in text.lower().split("="))
    return list(dict.fromkeys(text.replace(",", " ").split()))
