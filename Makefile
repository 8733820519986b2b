# Every target sets up its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch>=2.11,<2.15
BIN := $(VENV)/bin

.PHONY: demo test test-oldest benchmark benchmark-sharded gpu compiler

demo: $(VENV)/.installed
	$(BIN)/python -m tbe_inductor demo

test: $(VENV)/.installed-test $(VENV)/.installed-torchrec
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadfile

# The suite on the oldest torch that is supported, without TorchRec and FBGEMM.
# Lint and types are checked against the newest only.
test-oldest:
	$(MAKE) VENV=.venv-oldest TORCH='torch==2.11.*' .venv-oldest/.installed-test
	.venv-oldest/bin/pytest -n 2 --dist loadfile

benchmark: $(VENV)/.installed-fbgemm
	$(BIN)/python -m benchmarks $(ARGS)

benchmark-sharded: $(VENV)/.installed-torchrec
	$(BIN)/python -m benchmarks.sharded $(ARGS)

# The GPU tests, the benchmark and tuning, in ten minutes.
gpu: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks.gpu $(ARGS)

compiler:
	@command -v $${CXX:-g++} >/dev/null || command -v clang++ >/dev/null || { \
		echo "No C++ compiler was found. Install one (Debian or Ubuntu: apt install g++), or name it in CXX."; exit 1; }

$(VENV)/.installed: pyproject.toml | compiler
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install '$(TORCH)' -e .
	touch $@

# TorchRec asks for the CUDA build of FBGEMM, which would overwrite the CPU build. Both are for Linux only.
$(VENV)/.installed-torchrec: $(VENV)/.installed-torchrec-cpu
	if [ "$$(uname)" = Linux ]; then $(BIN)/pip install --no-deps torchrec==1.9.2; fi
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install '$(TORCH)' -e '.[$*]'
	touch $@
