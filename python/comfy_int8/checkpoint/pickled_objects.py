"""What stands in for the objects of a pickle, and the name of each tensor among them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import CheckpointError

_WRAPPERS = ("state_dict", "model_state_dict", "model")  # where training scripts keep the weights
_MAX_DEPTH = 100
_MAX_NAME_BYTES = 1 << 26  # in all: containers that share their contents multiply the names


class Inert(dict[Any, Any]):
    """Stands in for a class or a function. It keeps the call's arguments, and any items and fields."""

    name = ""
    arguments: tuple[Any, ...]
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: Any, **fields: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments = arguments
        made.update(fields)
        return made

    def __init__(self, *_: Any) -> None:
        """A pickle may or may not call this."""

    def __setstate__(self, state: Any) -> None:
        for part in state if isinstance(state, tuple) else [state]:  # a pair, if it has slots
            self.update(part) if isinstance(part, dict) else self.append(part)

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append


def _unwrapped(node: Any) -> Any:
    """A parameter's or a subclass's own tensor."""
    if isinstance(node, Inert) and node.name.startswith("_rebuild_parameter"):
        return node.arguments[0]
    if isinstance(node, Inert) and node.name == "_rebuild_from_type_v2":
        return node.arguments[0](*node.arguments[2])
    return node


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Inert) and node.name.startswith("_rebuild_")


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, dict):
        yield from node.items()
    items = node.arguments if isinstance(node, Inert) else node
    if isinstance(items, list | tuple | set | frozenset):
        yield from enumerate(items)


def _ways_to_tensors(root: Any) -> dict[int, list[tuple[Any, Any]]]:
    """For each container that holds a tensor at any depth, by its `id`, the children that lead to one."""
    parents: dict[int, list[tuple[Any, Any, Any]]] = defaultdict(list)
    waiting, reached = [root], []
    while waiting:
        node = waiting.pop()
        if _is_tensor(node):
            reached.append(node)
            continue
        for key, child in ((key, _unwrapped(child)) for key, child in _children(node)):
            if isinstance(child, dict | list | tuple | set | frozenset):
                if id(child) not in parents and child is not root:
                    waiting.append(child)
                parents[id(child)].append((node, key, child))
    ways: dict[int, list[tuple[Any, Any]]] = {}
    while reached:
        for parent, key, child in parents[id(reached.pop())]:
            if id(parent) not in ways:
                reached.append(parent)
            ways.setdefault(id(parent), []).append((key, child))
    return ways


def _named_tensors(path: Path, root: Any) -> dict[str, Inert]:
    """Keys and positions, joined by dots."""
    found: dict[str, Inert] = {}
    ways, spent = _ways_to_tensors(root), 0

    def visit(node: Any, prefix: str, ancestors: frozenset[int]) -> None:
        nonlocal spent
        spent += len(prefix) + 64
        if len(ancestors) > _MAX_DEPTH or spent > _MAX_NAME_BYTES:
            cause = f"its tensors are nested over {_MAX_DEPTH} deep, or their names pass 64 MB"
            raise CheckpointError(path, cause)
        if _is_tensor(node) and found.setdefault(prefix[:-1], node) is not node:
            raise CheckpointError(path, "two of its tensors have this name", prefix[:-1])
        for key, child in ways.get(id(node), ()) if id(node) not in ancestors else ():
            part = (
                key if isinstance(key, str | int | float) else f"{type(key).__name__}{len(found)}"
            )
            visit(child, f"{prefix}{part}.", ancestors | {id(node)})

    visit(root, "", frozenset())
    return dict(sorted(found.items()))


def _first_parts(names: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}


def tensor_calls(path: Path, root: Any) -> tuple[dict[str, Inert], list[str]]:
    """The call that would rebuild each tensor, by its name; and the keys beside the weights.

    The weights lose the name of the key that wraps them, unless they would then mix with the others.
    """
    root = _unwrapped(root)
    top = root if isinstance(root, dict) else {}
    wrapper = next((key for key in _WRAPPERS if isinstance(top.get(key), dict) and top[key]), None)
    if any(isinstance(node, Inert) and "_modules" in node for node in (root, top.get(wrapper))):
        raise CheckpointError(
            path, "it holds a whole pickled module; save its state_dict() instead"
        )
    found = _named_tensors(path, root)
    if wrapper is None:
        return found, []
    weights = _named_tensors(path, top[wrapper])
    wrapped = {f"{wrapper}.{name}" for name in weights}
    beside = {name: call for name, call in found.items() if name not in wrapped}
    if not weights or _first_parts(weights) & _first_parts(beside):
        return found, []
    return weights | beside, sorted(_first_parts(beside))
