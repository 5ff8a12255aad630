"""Named tuples as JSON objects, such that an older and a newer release can read each other's."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

Record = TypeVar("Record", bound=NamedTuple)


def from_fields(kind: type[Record], fields: Mapping[str, Any], **nested: Any) -> Record:
    """Unknown fields are ignored and missing ones take their defaults; without one, it is a TypeError."""
    known = {name: value for name, value in {**fields, **nested}.items() if name in kind._fields}
    return kind(**known)  # type: ignore[call-overload, no-any-return]
