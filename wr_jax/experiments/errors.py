"""How the command refuses bad input."""

from typing import Any


class UserError(Exception):
    """Bad input. The command prints the message without a traceback."""


def flag(name: str) -> str:
    """A field as the command spells it."""
    return f"--{name.replace('_', '-')}"


def require(holds: bool, option: str, value: Any, rule: str) -> None:
    """Refuses an option's value."""
    if not holds:
        raise UserError(f"{flag(option)} is {value}, but it must be {rule}.")
