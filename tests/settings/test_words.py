import pytest

from deform_compat.settings.words import Words, as_text


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        *[(text, "1") for text in ("1", "true", "Yes", " ON ", "1,", ",,1, ,")],
        *[(text, "0") for text in ("0", "False", "no", "OFF", "0,fast=no")],
        ("fast", "fast"),
        ("1,fast,fast", "fast"),
        (" Extensions , FAST ", "fast,extensions"),
        ("Report, fast", "fast,report"),
        ("fast verify", "fast,verify"),
        ("fast;verify", "fast,verify"),
        ('"fast,verify" ', "fast,verify"),
        ('fast=True, backend="cpu"', "fast,backend=cpu"),
        ("fast = 'yes', verify=False, backend=None", "fast"),
        ("fast=0", "1"),
        ("Backend = Portable, verify", "verify,backend=portable"),
        ("CUDA_AS = CPU, fast", "fast,cuda_as=cpu"),
        ('cuda_as="npu:1",backend=cpu', "backend=cpu,cuda_as=npu:1"),
        ("cuda_as=auto", "cuda_as=auto"),
        *[(f"fast,cuda_as={value}", "fast") for value in ("None", "off", "0")],
    ],
)
def test_forms(text, meaning):
    words = Words(text)
    assert (as_text(words.settings), words.complaint, words.is_silent) == (meaning, None, False)


def test_words_become_the_arguments_of_patch():
    found = Words("backend=native,verify").settings
    assert found.backend == "native"
    assert found.verify is True
    assert found.fast is False
    assert found.extensions is False


@pytest.mark.parametrize("text", ["", " ", ", ,"])
def test_empty_text_says_nothing(text):
    assert Words(text).is_silent
    assert Words(text).complaint is None


@pytest.mark.parametrize(
    "word",
    [
        "fats",
        "backend=gpu",
        "backend=",
        "fast=2",
        "2",
        "cuda_as",
        "cuda_as=",
        "cuda_as=on",
        "cuda_as=npu:",
    ],
)
def test_an_unknown_word_is_named_and_left_out(word):
    words = Words(f"verify,{word}")
    assert as_text(words.settings) == "verify"
    assert f"ignoring unknown word {word!r}" in words.complaint
    assert all(valid in words.complaint for valid in ("off", "extensions", "portable"))
    assert Words(word).is_silent


@pytest.mark.parametrize(
    ("text", "meaning", "cause"),
    [
        ("fast,backend=native,backend=cpu", "fast", "'backend=native' contradicts 'backend=cpu'"),
        ("fast, verify, fast=False", "verify", "'fast' contradicts 'fast=false'"),
        ("fast, no verify", "0", "'no' switches the whole patch off, which contradicts 'fast'"),
        ("cuda_as=cpu,cuda_as=npu", "1", "'cuda_as=cpu' contradicts 'cuda_as=npu'"),
        ("1,0", "0", "'0' switches the whole patch off, which contradicts '1'"),
    ],
)
def test_a_contradiction_is_named(text, meaning, cause):
    words = Words(text)
    assert as_text(words.settings) == meaning
    assert cause in words.complaint
