"""The parameters that a caller can set on a method."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

MAX_SHORTLIST = 1000


class MethodError(ValueError):
    """A request that the method cannot satisfy. The message names the cause and the remedy."""


@dataclass(frozen=True)
class Parameters:
    """`None` selects the method's default. The method reports the effective value."""

    kernel: Literal["gaussian", "linear"] = "gaussian"
    kernel_width: float | None = None  # w in exp(-|x - y|^2 / w), in the caller's units squared
    neighbours: int | None = None
    alpha: float | None = None
    beta: float | None = None
    gamma: float | None = None
    shortlist: int | None = None
    svm_c: float | None = None
    beta0: float | None = None
    push: float | None = None  # Rocchio's step away from the irrelevant mean
    solver: Literal["newton", "sdp"] = "newton"
    goal: Literal["rank", "find"] = "rank"
    seed: int = 0
    standardize: bool = False

    def __post_init__(self) -> None:
        for name, (expected, is_valid) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (math.isfinite(value) and is_valid(value)):
                raise MethodError(f"parameters.{name} must be {expected}, not {value}")


_POSITIVE = ("a positive number", lambda value: value > 0)
_NOT_NEGATIVE = ("zero or more", lambda value: value >= 0)
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "kernel_width": _POSITIVE,
    "neighbours": ("from 1 to 100", lambda value: 1 <= value <= 100),
    "alpha": _NOT_NEGATIVE,
    "beta": _POSITIVE,
    "gamma": _POSITIVE,
    "shortlist": (f"from 1 to {MAX_SHORTLIST}", lambda value: 1 <= value <= MAX_SHORTLIST),
    "svm_c": _POSITIVE,
    "beta0": ("at least 0 and below 1", lambda value: 0 <= value < 1),
    "push": _NOT_NEGATIVE,
}
