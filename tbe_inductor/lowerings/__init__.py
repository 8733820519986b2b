"""The Inductor lowerings. Each puts its op's kernel text into the output code, with the call that launches it."""

from . import ops

__all__ = ["ops"]
