"""What `torch.fx.symbolic_trace` does not make public."""

from torch.fx import _symbolic_trace

# Also true under `make_fx`, but not under `torch.compile` or `torch.export`.
may_be_tracing = _symbolic_trace.is_fx_symbolic_tracing
