"""The ledger as text, in ASCII for the sake of any console."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from deform_compat.report.ledger import Entry, Shapes, Tallies, Tally

MOST_ROWS = 20
_HEADINGS = ("operator", "input -> output", "dtype", "back end", "calls", "forward", "backward")
_FIRST_NUMBER = _HEADINGS.index("calls")


class _Row(NamedTuple):
    labels: tuple[str, ...]
    tallies: Sequence[Tallies]

    @property
    def calls(self) -> int:
        return sum(pair.forward.calls for pair in self.tallies)

    @property
    def seconds(self) -> float:
        return sum(tally.seconds for pair in self.tallies for tally in pair)

    @property
    def cells(self) -> tuple[str, ...]:
        return (*self.labels, str(self.calls), *map(_time, zip(*self.tallies)))


def table(layers: Sequence[Entry], program_seconds: float) -> list[str]:
    rows = sorted((row for layer in layers for row in _rows(layer)), key=lambda row: -row.seconds)
    total = _merged("", rows)
    if len(rows) > MOST_ROWS:
        rest = rows[MOST_ROWS - 1 :]
        rows[MOST_ROWS - 1 :] = [_merged(f"{len(rest)} more rows", rest)]
    headline = f"{total.calls} deformable call{'s' * (total.calls != 1)}"
    tallies = [tally for pair in total.tallies for tally in pair]
    if any(tally.timed for tally in tallies):
        share = total.seconds / program_seconds
        since = f"{_duration(program_seconds)} since the first"
        headline += f" took {_time(tallies)}, {share:.1%} of {since}"
    lines = [*_aligned([_HEADINGS, *(row.cells for row in rows)]), *_notes(layers)]
    if any(tally.timed < tally.calls for tally in tallies):
        lines.append("~ is scaled up from the calls that were timed, and ? means that none was.")
    return [headline, *lines]


def _rows(layer: Entry) -> Iterator[_Row]:
    def row(shapes: Shapes | None, tallies: Sequence[Tallies]) -> _Row:
        sizes = ["x".join("*" if n < 0 else str(n) for n in shape) for shape in shapes or ()]
        return _Row((layer.operator, " -> ".join(sizes), layer.dtype, _place(layer)), tallies)

    if None in layer.by_shapes:
        yield row(layer.common, list(layer.by_shapes.values()))
    else:
        yield from (row(shapes, [pair]) for shapes, pair in layer.by_shapes.items())


def _place(layer: Entry) -> str:
    return layer.backend if layer.device == "cpu" else f"{layer.backend} on {layer.device}"


def _merged(label: str, rows: Iterable[_Row]) -> _Row:
    return _Row((label, "", "", ""), [pair for row in rows for pair in row.tallies])


def _time(tallies: Sequence[Tally]) -> str:
    calls, timed = sum(t.calls for t in tallies), sum(t.timed for t in tallies)
    if not timed:
        return "?" if calls else "-"
    return "~" * (timed < calls) + _duration(sum(tally.seconds for tally in tallies))


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield "  ".join(
            cell.ljust(width) if column < _FIRST_NUMBER else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths))
        )


def _notes(layers: Sequence[Entry]) -> list[str]:
    """Those of the slowest layers first."""
    ordered = sorted(layers, key=lambda layer: -_merged("", _rows(layer)).seconds)
    return list(dict.fromkeys(note for layer in ordered for note in layer.notes or ()))
