"""Strict reading of stored JSON objects, which rejects unknown and missing keys."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from pydantic import TypeAdapter


class StoredFields:
    """The unread key-value pairs of one JSON object. `description` names it in error messages."""

    def __init__(self, stored_object: Mapping[str, Any], description: str) -> None:
        self.unread_fields = dict(stored_object)
        self.description = description

    def read_value(self, key: str, annotation: Any = Any) -> Any:
        """Remove `key` from `unread_fields`, and return its value validated as `annotation`.

        Raise ValueError if `key` is absent or its value is invalid.
        """
        if key not in self.unread_fields:
            raise ValueError(f"{self.description} lacks the key {key!r}")
        value = self.unread_fields.pop(key)
        return value if annotation is Any else _build_adapter(annotation).validate_python(value)


@contextmanager
def read_fields(stored_object: Mapping[str, Any], description: str) -> Iterator[StoredFields]:
    """Yield the fields of `stored_object`. Raise ValueError if the block leaves any unread."""
    fields = StoredFields(stored_object, description)
    yield fields
    if fields.unread_fields:
        unknown_key = next(iter(fields.unread_fields))
        raise ValueError(f"{description} has the unknown key {unknown_key!r}")


@cache
def _build_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
