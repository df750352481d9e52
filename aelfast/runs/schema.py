"""Strict conversion of TOML or JSON values into frozen dataclasses, guided by their annotations."""

import dataclasses
import difflib
import math
import reprlib
from collections.abc import Iterable, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from aelfast.errors import UserError

T = TypeVar("T")

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Range(NamedTuple):
    """Inclusive bounds, for use as `Annotated[int, Range(1)]`."""

    low: float
    high: float = math.inf


def nearest(name: str, valid: Iterable[str]) -> str:
    """The valid name most like `name`, also when only the section before its dot is wrong."""

    def likeness(other: str) -> float:
        ends = (name.rpartition(".")[2], other.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in ((name, other), ends))

    return max(valid, key=likeness)


def annotations(cls: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted name and the annotation of every setting under the dataclass `cls`."""
    hints = get_type_hints(cls, include_extras=True)
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from annotations(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hints[field.name]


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
    return {key: _convert(value, known[key], key) for key, value in values.items()}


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


def _convert(value: Any, hint: Any, key: str) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    shown = reprlib.repr(value)
    if origin is Annotated:
        value, (low, high) = _convert(value, args[0], key), args[1]
        if not low <= value <= high:
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise UserError(f"{key} must be {bounds}, not {shown}")
        return value
    if origin in (Union, UnionType):
        (inner,) = set(args) - {NoneType}
        return None if value is None else _convert(value, inner, key)
    if origin is Literal:
        if value not in args:
            guess = nearest(str(value), args)
            raise UserError(f"{key} must be one of {', '.join(args)}, not {shown}; did you mean {guess!r}?")
        return value
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise UserError(f"{key} must be a list in square brackets, not {shown}")
        return tuple(_convert(item, args[0], f"each item of {key}") for item in value)
    if hint is float and type(value) is int and value.bit_length() < 1000:
        value = float(value)
    if type(value) is not hint or (hint is float and not math.isfinite(value)):
        raise UserError(f"{key} must be {_WORDS[hint]}, not {shown}")
    return value
