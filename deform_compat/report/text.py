"""The ledger as text, in ASCII for the sake of any console."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from deform_compat.report.ledger import VARIES, Entry, Shape, Shapes, Tallies, Tally

MOST_ROWS = 20
_LABEL_HEADINGS = ("operator", "input -> output", "dtype", "back end")  # aligned to the left
_NUMBER_HEADINGS = ("calls", "forward", "backward")  # aligned to the right


class _Row(NamedTuple):
    tallies: Sequence[Tallies]
    operator: str = ""
    shapes: str = ""
    dtype: str = ""
    backend: str = ""

    @property
    def forward(self) -> list[Tally]:
        return [pair.forward for pair in self.tallies]

    @property
    def backward(self) -> list[Tally]:
        return [pair.backward for pair in self.tallies]

    @property
    def both_directions(self) -> list[Tally]:
        return self.forward + self.backward

    @property
    def calls(self) -> int:
        return sum(tally.calls for tally in self.forward)

    @property
    def seconds(self) -> float:
        return sum(tally.seconds for tally in self.both_directions)

    def cells(self) -> list[str]:
        labels = [self.operator, self.shapes, self.dtype, self.backend]
        numbers = [str(self.calls), _time(self.forward), _time(self.backward)]
        return labels + numbers


def table(layers: Sequence[Entry], program_seconds: float) -> list[str]:
    """A headline, then the rows with the slowest first, and then the notes."""
    rows = [row for layer in layers for row in _rows(layer)]
    rows.sort(key=lambda row: row.seconds, reverse=True)
    total = _merged(rows)
    if len(rows) > MOST_ROWS:
        shown = rows[: MOST_ROWS - 1]
        rest = rows[MOST_ROWS - 1 :]
        rows = [*shown, _merged(rest, label=f"{len(rest)} more rows")]

    lines = [_headline(total, program_seconds)]
    lines += _aligned(rows)
    lines += _notes(layers)
    if any(tally.timed < tally.calls for tally in total.both_directions):
        lines.append("~ is scaled up from the calls that were timed, and ? means that none was.")
    return lines


def _headline(total: _Row, program_seconds: float) -> str:
    calls = "1 deformable call" if total.calls == 1 else f"{total.calls} deformable calls"
    if not any(tally.timed for tally in total.both_directions):
        return calls
    share = total.seconds / program_seconds
    return (
        f"{calls} took {_time(total.both_directions)}, "
        f"{share:.1%} of {_duration(program_seconds)} since the first"
    )


def _rows(layer: Entry) -> list[_Row]:
    """One for each pair of shapes, or one for them all if there are too many."""
    if layer.overflow is not None:
        return [_row(layer, layer.common_shapes, [*layer.by_shapes.values(), layer.overflow])]
    return [_row(layer, shapes, [tallies]) for shapes, tallies in layer.by_shapes.items()]


def _row(layer: Entry, shapes: Shapes, tallies: Sequence[Tallies]) -> _Row:
    input, output = shapes
    return _Row(
        tallies,
        operator=layer.operator,
        shapes=f"{_shape(input)} -> {_shape(output)}",
        dtype=layer.dtype,
        backend=layer.backend if layer.device == "cpu" else f"{layer.backend} on {layer.device}",
    )


def _merged(rows: Iterable[_Row], label: str = "") -> _Row:
    return _Row([pair for row in rows for pair in row.tallies], operator=label)


def _shape(shape: Shape) -> str:
    return "x".join("*" if size == VARIES else str(size) for size in shape)


def _time(tallies: Sequence[Tally]) -> str:
    calls = sum(tally.calls for tally in tallies)
    timed = sum(tally.timed for tally in tallies)
    if calls == 0:
        return "-"
    if timed == 0:
        return "?"
    duration = _duration(sum(tally.seconds for tally in tallies))
    return f"~{duration}" if timed < calls else duration


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def _aligned(rows: Sequence[_Row]) -> Iterator[str]:
    """The headings and then the rows, in columns."""
    lines = [[*_LABEL_HEADINGS, *_NUMBER_HEADINGS]]
    lines += [row.cells() for row in rows]
    widths = [max(len(cell) for cell in column) for column in zip(*lines)]
    for cells in lines:
        padded = []
        for column, (cell, width) in enumerate(zip(cells, widths)):
            is_label = column < len(_LABEL_HEADINGS)
            padded.append(cell.ljust(width) if is_label else cell.rjust(width))
        yield "  ".join(padded)


def _notes(layers: Sequence[Entry]) -> list[str]:
    """Each note once, with those of the slowest layers first."""
    notes = []
    for layer in sorted(layers, key=_seconds_of, reverse=True):
        notes += layer.notes or []
    return list(dict.fromkeys(notes))


def _seconds_of(layer: Entry) -> float:
    return sum(row.seconds for row in _rows(layer))
