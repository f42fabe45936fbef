"""The type of a named feature. It needs no NumPy, so that an operator's commands start quickly."""

import math

from spar.record import Record

TEXT = "text"


class Feature(Record):
    name: str
    dtype: str
    """NumPy's name for its type, or `text`."""
    shape: tuple[int, ...] = ()
    ragged: bool = False
    """Whether it is a list of any length, in which each entry has that shape."""
    fill: int | None = None
    """If it is set, the feature may be left out. It is then this number for each token or item."""

    @property
    def value_type(self) -> str:
        return "object" if self.dtype == TEXT else self.dtype

    @property
    def single(self) -> bool:
        return not self.shape and not self.ragged

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def description(self) -> str:
        one, many = ("text", "texts") if self.dtype == TEXT else ("a number", "numbers")
        if self.shape:
            return f"{'a list, with for each entry ' * self.ragged}{many} of shape {list(self.shape)}"
        return f"a list of {many}" if self.ragged else one


Features = tuple[Feature, ...]
