# Every target sets up its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch>=2.11,<2.15
BIN := $(VENV)/bin

.PHONY: demo quick test test-all accept test-oldest test-recbole benchmark benchmark-sharded figures gpu compiler

demo: $(VENV)/.installed
	$(BIN)/python -m tbe_inductor demo

test: $(VENV)/.installed-test $(VENV)/.installed-torchrec
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'

test-all: test
	$(BIN)/pytest -n 2 --dist loadfile -m slow

# The eager C++ path, the patterns and the rules of the house.
quick: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/pytest -n 2 --dist loadfile -k 'not compile and not interpreter and not inductors' \
		tests/test_package.py tests/meta tests/optim/test_builtin.py tests/runtime/test_bounds.py \
		tests/runtime/test_lookups.py tests/patterns/test_idioms.py tests/templates/test_snapshots.py

accept: $(VENV)/.installed-test
	EXPECTTEST_ACCEPT=1 $(BIN)/pytest tests/test_expectations.py tests/templates/test_snapshots.py tests/keyed/test_kernel_text.py
	EXPECTTEST_ACCEPT=1 $(BIN)/pytest tests/test_docs.py -k api
	$(BIN)/ruff format tests/test_expectations.py

# The suite on the oldest torch that is supported, without TorchRec and FBGEMM.
# Lint and types are checked against the newest only.
test-oldest:
	$(MAKE) VENV=.venv-oldest TORCH='torch==2.11.*' .venv-oldest/.installed-test
	.venv-oldest/bin/pytest -n 2 --dist loadfile

# RecBole's models under its own Trainer. It needs a NumPy and a SciPy that are too old for the other environments.
test-recbole:
	$(MAKE) VENV=.venv-recbole .venv-recbole/.installed-recbole
	.venv-recbole/bin/python -c 'import recbole.trainer'
	.venv-recbole/bin/pytest tests/trainers/test_recbole.py

benchmark: $(VENV)/.installed-fbgemm
	$(BIN)/python -m benchmarks $(ARGS)

benchmark-sharded: $(VENV)/.installed-torchrec
	$(BIN)/python -m benchmarks.sharded $(ARGS)

# Every figure in the docs. Run it on a quiet machine.
figures: $(VENV)/.installed-torchrec
	$(BIN)/python -m benchmarks.figures $(ARGS)

# The GPU tests, the benchmark and tuning, in ten minutes.
gpu: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks.gpu $(ARGS)

compiler:
	@command -v $${CXX:-g++} >/dev/null || command -v clang++ >/dev/null || { \
		echo "No C++ compiler was found. Install one (Debian or Ubuntu: apt install g++), or name it in CXX."; exit 1; }

$(VENV)/.installed: pyproject.toml | compiler
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install '$(TORCH)' -e '.[examples]'
	touch $@

# TorchRec asks for the CUDA build of FBGEMM, which would overwrite the CPU build. Both are for Linux only.
$(VENV)/.installed-torchrec: $(VENV)/.installed-torchrec-cpu
	if [ "$$(uname)" = Linux ]; then $(BIN)/pip install --no-deps torchrec==1.9.2; fi
	touch $@

# RecBole uses np.float_, and its LightGCN a private method that SciPy 1.13 dropped. It asks for Ray and Plotly too,
# which its Trainer does not import.
$(VENV)/.installed-recbole: $(VENV)/.installed
	$(BIN)/pip install 'numpy<2' 'scipy<1.13' 'pandas<3' colorama colorlog psutil pytest pyyaml scikit-learn \
		tensorboard texttable thop
	$(BIN)/pip install --no-deps recbole==1.2.1
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install '$(TORCH)' -e '.[$*]'
	touch $@
