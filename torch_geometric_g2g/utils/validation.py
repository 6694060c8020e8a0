"""Checks of the values that users pass as options."""

from numbers import Integral
from typing import Any


def check_counts(minimum: int, **options: Any) -> None:
    """Each option is ``None`` or a whole number of at least ``minimum``."""
    for name, value in options.items():
        if value is not None and not (
            isinstance(value, Integral) and int(value) >= minimum
        ):
            raise ValueError(
                f"'{name}' must be an integer of at least {minimum} (got {value!r})"
            )


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ValueError(
            f"'{name}' must be one of {', '.join(map(repr, choices))} (got {value!r})"
        )
