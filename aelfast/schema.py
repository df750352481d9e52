"""The one place where settings are checked: frozen dataclasses whose annotations give types and ranges."""

import dataclasses
import difflib
import math
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from aelfast.errors import UserError

T = TypeVar("T")

# For each plain annotation, the values that it takes, and what an error calls them.
_KINDS: dict[type, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str, "text"),
}


class Range(NamedTuple):
    """Inclusive bounds on a number, or on a list's length, as in `Annotated[int, Range(1)]`.

    Any function can take its place there, if it returns the value or raises "must be ..." as a ValueError.
    """

    low: float
    high: float = math.inf

    def __call__(self, value: T) -> T:
        size: Any = len(value) if isinstance(value, tuple) else value
        if self.low <= size <= self.high:
            return value
        bounds = f"at least {self.low}" if self.high == math.inf else f"between {self.low} and {self.high}"
        raise ValueError(f"must have {bounds} items" if isinstance(value, tuple) else f"must be {bounds}")


class Checked:
    """A base for frozen dataclasses that check their fields however they are made.

    A subclass extends `__post_init__` only with rules that span several fields.
    """

    def __post_init__(self) -> None:
        cls: Any = type(self)
        for name, hint in _hints(cls).items():
            if not dataclasses.is_dataclass(hint):
                object.__setattr__(self, name, convert(getattr(self, name), hint, name))


@cache
def _hints(cls: Any) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def nearest(name: str, valid: Iterable[str]) -> str:
    """The valid name most like `name`, also when only the section before its dot is wrong."""

    def likeness(other: str) -> float:
        ends = (name.rpartition(".")[2], other.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in ((name, other), ends))

    return max(valid, key=likeness)


def annotations(cls: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted name and the annotation of every setting under the dataclass `cls`."""
    for name, hint in _hints(cls).items():
        if dataclasses.is_dataclass(hint):
            yield from annotations(hint, f"{prefix}{name}.")
        else:
            yield prefix + name, hint


def plain_type(hint: Any) -> Any:
    """`hint` without its bounds or its items' type."""
    return plain_type(get_args(hint)[0]) if get_origin(hint) is Annotated else get_origin(hint) or hint


def flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat = {}
    for key, value in table.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def check(cls: type, values: dict[str, Any]) -> dict[str, Any]:
    """`values`, by dotted name, in their annotated types. An unknown name or a wrong value is an error."""
    known = dict(annotations(cls))
    for key in values:
        if key not in known:
            raise UserError(f"unknown setting {key!r}; did you mean {nearest(key, known)!r}?")
    return {key: convert(value, known[key], key) for key, value in values.items()}


def build(cls: type[T], values: dict[str, Any]) -> T:
    """`cls` with its defaults replaced by `values`, which are given by dotted name."""
    return _replace(cls(), check(cls, values))


def _replace(instance: Any, values: dict[str, Any]) -> Any:
    changes = {key: value for key, value in values.items() if "." not in key}
    for section in dict.fromkeys(key.partition(".")[0] for key in values if "." in key):
        inner = {key.partition(".")[2]: v for key, v in values.items() if key.startswith(section + ".")}
        try:
            changes[section] = _replace(getattr(instance, section), inner)
        except UserError as error:
            raise UserError(f"in [{section}]: {error}") from None
    return dataclasses.replace(instance, **changes)


def convert(value: Any, hint: Any, key: str) -> Any:
    """`value` as the type `hint`, or an error that calls it `key`."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        plain = convert(value, args[0], key)
        try:
            return args[1](plain)
        except ValueError as error:
            raise UserError(f"{key} {error}, not {reprlib.repr(value)}") from None
    if origin is Literal:
        if isinstance(value, str) and value in args:
            return value
        shown, guess = reprlib.repr(value), nearest(str(value), args)
        raise UserError(f"{key} must be one of {', '.join(args)}, not {shown}; did you mean {guess!r}?")
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise UserError(f"{key} must be a list in square brackets, not {reprlib.repr(value)}")
        return tuple(convert(item, args[0], f"each item of {key}") for item in value)
    kind, name = _KINDS[hint]
    if isinstance(value, kind) and isinstance(value, bool) == (hint is bool):
        with suppress(OverflowError):  # from a whole number that no float can hold
            if hint is not float or math.isfinite(value):
                return hint(value)
    raise UserError(f"{key} must be {name}, not {reprlib.repr(value)}")
