"""The base of everything that spar validates or stores."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from spar.errors import BadInput


class Record(BaseModel):
    """Immutable, with no unknown field and no NaN."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def checked(cls, **fields: Any) -> Self:
        """Build from a user's values."""
        try:
            return cls(**fields)
        except ValidationError as error:
            raise BadInput(explain(error.errors())) from None

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def explain(problems: Any) -> str:
    """Pydantic's findings as one line that never repeats the input."""
    lines = []
    for problem in problems[:3]:
        location = ".".join(str(part)[:60] for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = "there is no such name"
        lines.append(f"{location}: {message}" if location else message)
    return "; ".join(lines)


def _ordered(limits: tuple[float, float]) -> tuple[float, float]:
    if not 0 < limits[1] - limits[0] < float("inf"):
        raise ValueError("the lower limit must be under the upper one")
    return limits


Range = Annotated[tuple[float, float], AfterValidator(_ordered)]
