"""What quantising a model's tables saved, and what it cost."""

from torch import nn

from ..errors import ConfigError
from .table import Loss
from .whole import tables_of


class Report(dict[str, Loss]):
    def __str__(self) -> str:
        width = max(map(len, ["table", *self]))
        lines = [f"{'table':<{width}}{'bytes before':>17}{'bytes after':>17}{'rows kept':>15}  max error  rel. error"]
        for name, (before, after, rows, worst, relative) in self.items():
            lines.append(f"{name:<{width}}{before:>17,}{after:>17,}{rows:>15,}{worst:>11.2e}{relative:>12.2e}")
        return "\n".join(lines)


def report(model: nn.Module) -> Report:
    """What quantising saved and cost, for a model that `quantize` returned.

    The result prints as a table. It is a dict from each table's name to a named tuple.

    Returns:
        bytes_before, bytes_after: The table's size. The second includes a row map, and a tied layer's float copy.
        kept_rows: How many rows are stored.
        max_error: The largest error of any element of those rows.
        relative_error: The L2 norm of their errors, over that of the rows.
    """
    losses = {name: table.loss for name, table in tables_of(model).items() if table.loss}
    if not losses:
        raise ConfigError("No table here was converted from float rows. Give a model as tbe.quantize returned it.")
    return Report(losses)
