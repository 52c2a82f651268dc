import pytest

from deform_compat.startup.words import Words, spelled


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        *[(text, "1") for text in ("1", "true", "Yes", " ON ", "1,", ",,1, ,")],
        *[(text, "0") for text in ("0", "False", "no", "OFF", "fast,0")],
        ("fast", "fast"),
        ("1,fast,fast", "fast"),
        (" Extensions , FAST ", "fast,extensions"),
        ("Report, fast", "fast,report"),
        ("fast verify", "fast,verify"),
        ("fast;verify", "fast,verify"),
        ('"fast,verify" ', "fast,verify"),
        ("Backend = Portable, verify", "verify,backend=portable"),
    ],
)
def test_spellings(text, meaning):
    words = Words(text)
    assert (spelled(words.settings), words.complaint, words.is_silent) == (meaning, None, False)


def test_words_become_the_arguments_of_patch():
    found = Words("backend=native,verify").settings
    assert (found.fast, found.backend, found.verify, found.extensions) == (
        False,
        "native",
        True,
        False,
    )


@pytest.mark.parametrize("text", ["", " ", ", ,"])
def test_empty_text_says_nothing(text):
    assert Words(text).is_silent
    assert Words(text).complaint is None


@pytest.mark.parametrize("word", ["fats", "backend=gpu", "backend=", "fast=0", "2"])
def test_an_unknown_word_is_named_and_left_out(word):
    words = Words(f"verify,{word}")
    assert spelled(words.settings) == "verify"
    assert f"unknown word {word!r}" in words.complaint
    assert all(valid in words.complaint for valid in ("off", "extensions", "portable"))
    assert Words(word).is_silent


def test_two_back_ends_force_neither():
    words = Words("fast,backend=native,backend=portable")
    assert spelled(words.settings) == "fast"
    assert "more than one back end" in words.complaint
