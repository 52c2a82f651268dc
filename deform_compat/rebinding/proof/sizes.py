"""Symbolic sizes. Their code may add and multiply these, but cannot branch on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Union

from deform_compat.rebinding.proof.opaque import Opaque, UnprovedError

Product = tuple[str, ...]  # Symbols, sorted. The product of none is 1.
MOST_LEVELS = 64  # Models have up to 5.


class Size(Opaque):
    """A sum of products of symbols, such as ``height 0 * width 0 + height 1 * width 1``."""

    def __init__(self, terms: Counter[Product]) -> None:
        super().__init__("a size")
        self.terms = terms  # Each product, with its coefficient.

    def __add__(self, other: Length) -> Size:
        return Size(self.terms + terms_of(other))

    def __mul__(self, other: Length) -> Size:
        terms: Counter[Product] = Counter()
        for left, left_coefficient in self.terms.items():
            for right, right_coefficient in terms_of(other).items():
                product = tuple(sorted(left + right))
                terms[product] += left_coefficient * right_coefficient
        return Size(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        """Two different sums may be equal for some sizes, so the answer is never False."""
        if not is_same(self, other):
            self.refuse()
        return True

    def item(self) -> Size:
        """A size may be an element of a tensor of shapes."""
        return self


Length = Union[int, Size]


def symbol(name: str) -> Size:
    return Size(Counter({(name,): 1}))


def terms_of(length: object) -> Counter[Product]:
    if isinstance(length, Size):
        return length.terms
    if type(length) is not int or length < 0:
        raise UnprovedError("it computes with a size")
    if length == 0:
        return Counter()
    return Counter({(): length})


def is_same(first: object, second: object) -> bool:
    """Whether two lengths are equal whatever their symbols stand for."""
    return terms_of(first) == terms_of(second)


def sides(level: int) -> tuple[str, str]:
    """The symbols for a level's height and width."""
    return f"height {level}", f"width {level}"


def area(level: int) -> Size:
    height, width = sides(level)
    return symbol(height) * symbol(width)


def level_with(axes: Sequence[object]) -> int | None:
    """The level whose height and width these two axes are."""
    for level in range(MOST_LEVELS):
        height, width = sides(level)
        if list(axes) == [(height,), (width,)]:
            return level
    return None
