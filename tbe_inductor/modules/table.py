"""One table of a lookup module."""

from typing import Any

import torch
from torch import nn

from ..memory import empty_table
from ..spec import Table


class EmbeddingTable(nn.Module):
    """Holds a table's rows as `weight`. Pass it to a `tbe.optim` optimizer to train this table apart from the rest."""

    # Set by the optimizer that takes the table over. A graph is specialised on the rule's key, never on the owner.
    owner: Any = None
    rule_key = ""

    def __init__(self, name: str, table: Table, device: torch.device | str | None) -> None:
        super().__init__()
        self.name, self.padding_idx = name, table.padding_idx
        self.weight = nn.Parameter(empty_table((table.rows, table.dim), table.dtype, device))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        bound = self.weight.shape[0] ** -0.5
        self.weight.uniform_(-bound, bound)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def extra_repr(self) -> str:
        rows, dim = self.weight.shape
        return f"{rows}, {dim}, dtype={self.weight.dtype}"

    def __getstate__(self) -> dict[str, Any]:
        """As with any module, the original's optimizer does not train a copy. One that is copied along reattaches."""
        return {key: value for key, value in super().__getstate__().items() if key not in ("owner", "rule_key")}
