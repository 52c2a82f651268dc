"""Settings on the command line. Unlike in the variable, a wrong word here is an error."""

from __future__ import annotations

import argparse

from deform_compat.startup.words import Words, spelled, valid_words

HELP = "as in DEFORM_COMPAT, such as fast or backend=portable,verify"


def checked(text: str) -> str:
    words = Words(text)
    if words.complaint or words.is_silent:
        raise argparse.ArgumentTypeError(words.complaint or f"no word given. {valid_words()}")
    return spelled(words.settings)
