"""Settings as text, such as ``fast,verify``: in the variable, the marker and the commands."""

from typing import Any

from deform_compat.names import BACKENDS, FLAGS, OFF, ON, WORDS
from deform_compat.settings.state import Settings

_VALID = f"Valid words: {', '.join(WORDS)}"


class Words:
    """What a text asks for. ``complaint`` names the words that make no sense, or disagree."""

    def __init__(self, text: str) -> None:
        said: dict[str, dict[object, str]] = {}  # for each setting: its values, and their words
        faults, unknown = [], []
        for word in _split(text):
            if meaning := _meaning(word):
                name, value = meaning
                said.setdefault(name, {}).setdefault(value, word)
            else:
                unknown.append(f"unknown word {word!r}")
        if unknown:
            faults.append(f"ignoring {', '.join(unknown)}")
        self.is_silent = not said  # it says neither on nor off
        switch = said.pop("on", {})
        chosen: dict[str, Any] = {}
        for name, values in said.items():
            if len(values) == 1:
                (chosen[name],) = values
            else:
                both = " contradicts ".join(map(repr, values.values()))
                faults.append(f"{both}, so neither counts")
        self.settings = None if self.is_silent or False in switch else Settings(**chosen)
        others = [w for values in (switch, *said.values()) for v, w in values.items() if v]
        if False in switch and others:
            faults.append(
                f"{switch[False]!r} switches the whole patch off, which contradicts {others[0]!r}. "
                f"To do without one setting, leave it out or write it as in verify=False"
            )
        self.complaint = f"{'. '.join(faults)}. {_VALID}" if faults else None
        # On a command line, unlike in the variable, a wrong word is an error.
        silence = f"no word given. {_VALID}" * self.is_silent
        self.objection = (self.complaint or silence).removeprefix("ignoring ")


def _meaning(word: str) -> "tuple[str, object] | None":
    """A setting and its value."""
    name, equals, value = word.partition("=")
    if word in (*ON, *OFF):
        return "on", word in ON
    if name in FLAGS and (not equals or value in (*ON, *OFF)):
        return name, value not in OFF
    if name == "backend" and value in (*BACKENDS, "none"):
        return name, value if value in BACKENDS else None
    return None


def as_text(settings: "Settings | None") -> str:
    """The shortest text that gives these settings."""
    if settings is None:
        return "0"
    words = [flag for flag in FLAGS if getattr(settings, flag)]
    if settings.backend:
        words.append(f"backend={settings.backend}")
    return ",".join(words) or "1"


def _split(text: str) -> list[str]:
    for quote in "\"'":  # around a value, or the whole text: Windows keeps those too
        text = text.replace(quote, " ")
    text = text.replace(";", ",")
    text = "=".join(part.strip() for part in text.lower().split("="))
    return list(dict.fromkeys(text.replace(",", " ").split()))
