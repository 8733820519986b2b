"""What the patterns did to a model."""

import dataclasses


@dataclasses.dataclass(repr=False)
class Report:
    """`fused` lists the tables of each batched lookup. `skipped` says why a table's lookup was left to Inductor.

    `updates` says how each table is trained.
    """

    fused: list[list[str]] = dataclasses.field(default_factory=list)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    updates: dict[str, str] = dataclasses.field(default_factory=dict)
    _lines: list[list[str]] = dataclasses.field(default_factory=list)

    def add(self, features: list[tuple[str, str]]) -> None:
        """Notes a batched lookup, by the table and the description of each of its features."""
        self.fused.append(list(dict.fromkeys(name for name, _ in features)))
        self._lines.append([f"  {name}: {description}" for name, description in features])

    def skip(self, name: str, reason: str) -> None:
        self.skipped.setdefault(name, reason)

    def __repr__(self) -> str:
        lines = [] if self.fused else ["No lookup was batched."]
        for number, (tables, features) in enumerate(zip(self.fused, self._lines, strict=True), 1):
            lines += [f"Lookup {number}, of {len(tables)} table{'s' * (len(tables) > 1)}:", *features]
        lines += ["Not batched:"] * bool(self.skipped)
        lines += [f"  {name}: {reason}" for name, reason in self.skipped.items()]
        lines += ["Updated:"] * bool(self.updates)
        return "\n".join([*lines, *(f"  {name}: {how}" for name, how in self.updates.items())])
