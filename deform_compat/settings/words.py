"""Settings as text, such as ``fast,verify``: in the variable, the marker and the commands."""

from __future__ import annotations

from typing import NamedTuple

from deform_compat.names import AUTO, BACKENDS, CUDA_AS, FLAGS, OFF, ON, WORDS
from deform_compat.settings.state import Settings

_VALID = f"Valid words: {', '.join(WORDS)}, {CUDA_AS}{AUTO}, {CUDA_AS}DEVICE"
_SWITCH = "switch"  # The setting that words such as "1" and "off" speak of: the patch as a whole.


class _Word(NamedTuple):
    spelling: str
    setting: str  # A flag, "backend", "cuda_as" or _SWITCH.
    value: bool | str | None


# For each setting that a text speaks of, the first word for each value that it gives the setting.
# So a setting with more than one word is contradicted.
_Said = dict[str, list[_Word]]


class Words:
    """What a text asks for.

    Attributes:
        is_silent: whether it has no known word, and so says neither on nor off.
        settings: what it asks for, or None if it is silent or says off.
        complaint: a warning about words that are unknown or disagree, or None.
        objection: the same as an error for a command line, where silence is wrong too. It is
            empty if all is well.
    """

    def __init__(self, text: str) -> None:
        known = []
        unknown = []
        for spelling in _split(text):
            word = _parse(spelling)
            if word is None:
                unknown.append(spelling)
            else:
                known.append(word)
        said = _by_setting(known)

        self.is_silent = not known
        self.settings: Settings | None = None
        if known and _word_for_off(said) is None:
            self.settings = _settings_from(said)

        faults = _contradictions(said)
        if unknown:
            faults.insert(0, ", ".join(f"unknown word {spelling!r}" for spelling in unknown))
        self.complaint: str | None = None
        self.objection = ""
        if faults:
            self.objection = ". ".join([*faults, _VALID])
            self.complaint = f"ignoring {self.objection}" if unknown else self.objection
        elif self.is_silent:
            self.objection = f"no word given. {_VALID}"


def as_text(settings: Settings | None) -> str:
    """The shortest text that gives these settings."""
    if settings is None:
        return "0"
    words = [flag for flag in FLAGS if getattr(settings, flag)]
    if settings.backend:
        words.append(f"backend={settings.backend}")
    if settings.cuda_as:
        words.append(f"{CUDA_AS}{settings.cuda_as}")
    return ",".join(words) if words else "1"


def _split(text: str) -> list[str]:
    """The words in lower case, each once."""
    # Quotes may surround a value, or on Windows the whole text.
    for quote in ('"', "'"):
        text = text.replace(quote, " ")
    # Spaces around "=" do not end a word.
    text = "=".join(part.strip() for part in text.lower().split("="))
    for separator in (",", ";"):
        text = text.replace(separator, " ")
    return list(dict.fromkeys(text.split()))


def _parse(spelling: str) -> _Word | None:
    """It gives None for an unknown word."""
    if spelling in ON + OFF:
        return _Word(spelling, _SWITCH, spelling in ON)
    if spelling in FLAGS:
        return _Word(spelling, spelling, True)
    setting, _, value = spelling.partition("=")
    if setting in FLAGS and value in ON + OFF:
        return _Word(spelling, setting, value in ON)
    if setting == "backend" and value in BACKENDS:
        return _Word(spelling, setting, value)
    if setting == "backend" and value == "none":
        return _Word(spelling, setting, None)
    if setting == "cuda_as" and value in ("none", *OFF):
        return _Word(spelling, setting, None)
    if setting == "cuda_as" and value not in ON and _looks_like_a_device(value):
        return _Word(spelling, setting, value)
    return None


def _looks_like_a_device(text: str) -> bool:
    """As "npu" and "npu:1" do. Only torch can say whether there is such a device."""
    device_type, colon, index = text.partition(":")
    return device_type.isidentifier() and (index.isdecimal() or not colon)


def _by_setting(words: list[_Word]) -> _Said:
    said: _Said = {_SWITCH: []}
    for word in words:
        earlier_words = said.setdefault(word.setting, [])
        if all(earlier.value != word.value for earlier in earlier_words):
            earlier_words.append(word)
    return said


def _word_for_off(said: _Said) -> _Word | None:
    for word in said[_SWITCH]:
        if not word.value:
            return word
    return None


def _settings_from(said: _Said) -> Settings:
    """A setting that is contradicted keeps its default."""
    values = {setting: words[0].value for setting, words in said.items() if len(words) == 1}
    backend = values.get("backend")
    cuda_as = values.get("cuda_as")
    return Settings(
        fast=bool(values.get("fast")),
        backend=backend if isinstance(backend, str) else None,
        verify=bool(values.get("verify")),
        extensions=bool(values.get("extensions")),
        report=bool(values.get("report")),
        strict=bool(values.get("strict")),
        cuda_as=cuda_as if isinstance(cuda_as, str) else None,
    )


def _contradictions(said: _Said) -> list[str]:
    faults = []
    asking_for_something = []
    for setting, words in said.items():
        asking_for_something += [word for word in words if word.value]
        if setting != _SWITCH and len(words) > 1:
            rivals = " contradicts ".join(repr(word.spelling) for word in words)
            faults.append(f"{rivals}, so neither counts")
    off = _word_for_off(said)
    if off is not None and asking_for_something:
        faults.append(
            f"{off.spelling!r} switches the whole patch off, which contradicts "
            f"{asking_for_something[0].spelling!r}. "
            f"To do without one setting, leave it out or write it as in verify=False"
        )
    return faults
