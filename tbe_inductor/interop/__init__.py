"""Our kernels behind our neighbours' interfaces: `interop.fbgemm` and `interop.torchrec`. Neither is imported here."""
