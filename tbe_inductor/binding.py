"""Gives one of torch's objects methods of ours, and leaves its class alone.

They go into its `__dict__`. Pickles, copies, `DataParallel` and libraries such as higher copy that, and would call the
original through them. So the dict lists only what was in it before, and all of those get the stock object.
"""

from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

_ABSENT = object()


class _Attributes(dict[str, Any]):
    """Attribute lookup reads a dict's own entries, whatever its methods say."""

    bound: dict[str, tuple[Any, Any]]  # each value of ours, and the one that it covers

    def copy(self) -> dict[str, Any]:
        listed = dict(super().items())
        for name, (ours, covered) in self.bound.items():
            if listed.get(name) is ours and covered is _ABSENT:
                del listed[name]
            elif listed.get(name) is ours:
                listed[name] = covered
        return listed

    def clear(self) -> None:
        self.bound.clear()
        super().clear()

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return self.copy().keys()

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        return self.copy().values()

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        return self.copy().items()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def bind(instance: object, **values: Any) -> None:
    attributes = vars(instance)
    if not isinstance(attributes, _Attributes):
        attributes = _Attributes(attributes)
        attributes.bound = {}
        object.__setattr__(instance, "__dict__", attributes)
    for name, value in values.items():
        attributes.bound[name], attributes[name] = (value, attributes.copy().get(name, _ABSENT)), value


def unbind(instance: object) -> None:
    """A method that the program has wrapped since stays, and has to pass calls on."""
    object.__setattr__(instance, "__dict__", vars(instance).copy())
