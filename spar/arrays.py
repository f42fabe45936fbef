"""The array type that spar's signatures use."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
