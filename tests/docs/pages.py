"""Reads the manual's code blocks. docs/internals/testing.md says what each kind of block means."""

import re
from typing import NamedTuple

from tests.support.processes import ROOT

PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)
# Its groups are the fields of Block: an optional comment, the language, and the fenced text.
_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_NUMBER = r"-?\d[\d.,]*(?:e[-+]\d+)?"
_TIME = rf"{_NUMBER} (?:µs|ms|s)\b"


class Block(NamedTuple):
    note: str  # The HTML comment above it.
    language: str
    text: str

    @property
    def is_left_out(self):
        return self.note.startswith(("not run: ", "tested by: "))

    @property
    def file_name(self):
        """The name to save it under, or None."""
        named = re.match(r"# (\w+\.py)\n", self.text)
        return named[1] if named and self.language == "python" else None


def blocks_in(markdown):
    return [Block(*parts) for parts in _BLOCK.findall(markdown)]


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks_of(page):
    return blocks_in(text_of(page))


def script_for(blocks):
    """A bash script that follows the page. Its Python runs as one program, at its last block."""
    blocks = [block for block in blocks if not block.is_left_out]
    program = [block for block in blocks if block.language == "python" and not block.file_name]
    steps = []
    for block in blocks:
        if block.file_name:
            steps.append(_saving(block.file_name, block.text))
        elif block.language == "sh" and block.note == "fails":
            # The shell stops at a failure, except in a condition. The text ends with a newline.
            steps.append(f"if {block.text}then echo 'That should have failed.'; exit 1; fi")
        elif block.language == "sh":
            steps.append(block.text)
        elif program and block is program[-1]:
            steps.append(_saving("page.py", "".join(part.text for part in program)))
            steps.append("python page.py")
    return "\n".join(steps)


def lines_not_in(output, blocks):
    """The lines that the page shows as output, but that the run did not print."""
    shown = [block for block in blocks if block.language == "text" and not block.is_left_out]
    printed = [_with_single_spaces(line) for line in output.splitlines()]
    return [
        line
        for block in shown
        for line in block.text.splitlines()
        if not any(map(_pattern_for(line).fullmatch, printed))
    ]


def _saving(name, text):
    return f"cat > {name} <<'END_OF_FILE'\n{text}END_OF_FILE"


def _pattern_for(line):
    """Any number or time stands for any other, and three dots stand for any text."""
    pattern = ""
    for part in re.split(rf"( ?\.\.\. ?|{_TIME}|{_NUMBER})", _with_single_spaces(line)):
        if part.strip() == "...":
            pattern += ".*"
        elif re.fullmatch(_TIME, part):
            pattern += _TIME
        elif re.fullmatch(_NUMBER, part):
            pattern += _NUMBER
        else:
            pattern += re.escape(part)
    return re.compile(pattern)


def _with_single_spaces(line):
    """A table's columns are as wide as its numbers."""
    return " ".join(line.split())
