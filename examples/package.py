"""Builds an AOT package without its weights, for serve.cpp to run: `python examples/package.py DIRECTORY`."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package

import tbe_inductor as tbe

# Without the second, Inductor compiles a small weight such as a bias into the code, where it cannot be replaced.
LEAVE_OUT = {"aot_inductor.package_constants_in_so": False, "always_keep_tensor_constants": True}


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = tbe.EmbeddingBags([tbe.Table(1000, 32, name="item"), tbe.Table(50, 8, name="city", pooling="mean")])
        self.score = nn.Linear(40, 1)

    def forward(self, indices: Tensor, offsets: Tensor) -> Tensor:
        return self.score(self.bags(indices, offsets)).squeeze(1)


def build(model: nn.Module, directory: Path) -> Path:
    """Writes `model.pt2`, a file for each weight, and `weights.txt`, which lists their names and shapes."""
    # Export takes a size of 0 or 1 for a constant, so the example has two bags for each feature.
    example = torch.tensor([3, 7, 7, 1, 4]), torch.tensor([0, 2, 3, 4, 5])
    dynamic = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, example, dynamic_shapes=(dynamic, dynamic))
    package = directory / "model.pt2"
    directory.mkdir(parents=True, exist_ok=True)
    aoti_compile_and_package(program, package_path=str(package), inductor_configs=dict(LEAVE_OUT))

    with (directory / "weights.txt").open("w") as manifest:
        for name, weight in model.state_dict().items():
            weight.numpy().tofile(directory / name)
            print(name, *weight.shape, file=manifest)
    return package


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    print(build(Ranker().eval(), parser.parse_args().directory))
