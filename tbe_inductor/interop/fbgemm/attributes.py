"""What programs read from FBGEMM's modules. Each is derived from the module's state, so it cannot go stale."""

import logging
from typing import Any

import torch

from .enums import PoolingMode


class Attributes:
    current_device: torch.device
    pooling_mode: PoolingMode
    use_mtia = False

    @property
    def use_cpu(self) -> bool:
        return self.current_device.type == "cpu"

    @property
    def is_nobag(self) -> bool:
        return self.pooling_mode == PoolingMode.NONE

    @property
    def uuid(self) -> str:
        """Tells the modules of one process apart in its log."""
        return f"{id(self):x}"

    def log(self, msg: Any) -> None:
        logging.getLogger("tbe_inductor").info("[TBE=%s] %s", self.uuid, msg)
