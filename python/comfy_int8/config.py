"""A JSON configuration or index, whose faults are reported by file and key."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import CheckpointError
from .files import read_json


@dataclass(frozen=True)
class Config:
    path: Path
    values: Mapping[str, Any]
    prefix: str = ""

    @classmethod
    def read(cls, path: Path) -> "Config":
        return cls(path, read_json(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, wanted: str) -> CheckpointError:
        found = f"got {self.values[key]!r:.200}" if key in self.values else "but is missing"
        return CheckpointError(self.path, f"{self.prefix}{key} must be {wanted}, {found}")

    def section(self, key: str) -> "Config":
        if not isinstance(self.values.get(key), dict):
            raise self.error(key, "an object")
        return Config(self.path, self.values[key], f"{self.prefix}{key}.")

    def sections(self, key: str) -> list["Config"]:
        values = self.values.get(key)
        if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
            raise self.error(key, "a list of objects")
        return [
            Config(self.path, value, f"{self.prefix}{key}[{i}].") for i, value in enumerate(values)
        ]

    def text(self, key: str) -> str:
        value = self.values.get(key)
        if not isinstance(value, str) or not value:
            raise self.error(key, "some text")
        return value

    def integer(self, key: str, least: int = 1) -> int:
        value = self.values.get(key)
        if type(value) is not int or value < least:
            raise self.error(key, f"a whole number from {least} up")
        return value

    def number(self, key: str) -> float:
        value = self.values.get(key)
        if not isinstance(value, int | float) or not 0 < value < float("inf"):
            raise self.error(key, "a positive number")
        return value

    def integers(self, key: str, least: int = 1) -> list[int]:
        values = self.values.get(key)
        if not isinstance(values, list) or not all(
            type(v) is int and least <= v < 2**31 for v in values
        ):
            raise self.error(key, f"a list of whole numbers from {least} up")
        return values

    def choice(self, key: str, *allowed: str) -> str:
        """An absent key means the first choice."""
        value = self.values.get(key) or allowed[0]
        if value not in allowed:
            raise self.error(key, " or ".join(allowed))
        return value
