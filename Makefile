PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --disable-pip-version-check --constraint config/constraints.txt
BUILD_INPUTS := pyproject.toml config/constraints.txt CMakeLists.txt $(shell find engine/backends/cpu/native -type f)

# Each core gets a worker of one thread. More than 8 would only wait for the longest file, and each takes up to
# 4 GB. The tests start Python a hundred times, so its bytecode is cached.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 8

# The pip options that find torch. Set it to nothing to take whichever build pip would.
TORCH_SOURCE ?= $(shell sh config/torch-source.sh $(BIN)/pip)

.PHONY: serve wheel test test-kernels quick lint format openapi clean

# For example: make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 9000"
serve: $(VENV)/.built
	@exec $(BIN)/rushlight serve $(ARGS)

# It installs with no compiler, on this kind of CPU and this version of Python.
wheel: | $(BIN)/pip
	@$(check-tools)
	$(BIN)/pip wheel --disable-pip-version-check --no-deps --wheel-dir dist .

test: lint
	$(PYTEST) -m "not kernel_builds" $(ARGS)

# Compiles the kernels for other CPUs and runs them under emulation, with sanitizers, and for several GPUs.
test-kernels: $(VENV)/.dev
	$(PYTEST) --dist load -m kernel_builds $(ARGS)

# The short tests, and one case of each long test of the core.
quick: $(VENV)/.dev
	$(PYTEST) --ignore tests/end_to_end -m "quick or not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

openapi: $(VENV)/.built
	$(BIN)/python -m app.api.table > openapi/openapi.json

clean:
	rm -rf $(VENV) build dist

$(BIN)/pip:
	@$(check-tools)
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: $(BUILD_INPUTS) | $(BIN)/pip
	@$(check-tools)
	$(install-torch)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/pip
	@$(check-tools)
	$(install-torch)
	$(INSTALL) --editable '.[dev]'
	@touch $(VENV)/.built $@

# Only torch itself comes from there. Its dependencies come from the usual index, with the rest.
install-torch = $(if $(TORCH_SOURCE),$(INSTALL) --no-deps $(TORCH_SOURCE) torch)

define check-tools
$(if $(shell command -v $(firstword $(CXX))),,\
	$(error No C++ compiler was found. Install g++ or clang, or name one in CXX))\
$(if $(shell $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) and print(1)' 2>/dev/null),,\
	$(error Python 3.11 or later was not found. Install it, or name it in PYTHON))
endef
