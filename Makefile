PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --disable-pip-version-check --constraint config/constraints.txt
BUILD_INPUTS := pyproject.toml config/constraints.txt CMakeLists.txt $(shell find engine/backends/cpu/native -type f)

.PHONY: serve test quick lint format openapi clean

# For example: make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 9000"
serve: $(VENV)/.built
	@exec $(BIN)/rushlight serve $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

# The tests that need no download, browser, cluster or compiler. Each core runs one, on one thread.
quick: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist loadfile --ignore tests/end_to_end -m "not slow" $(ARGS)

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

$(VENV)/.built: $(BUILD_INPUTS)
	@$(check-tools)
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(BUILD_INPUTS)
	@$(check-tools)
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[dev]'
	@touch $(VENV)/.built $@

define check-tools
$(if $(shell command -v $(firstword $(CXX))),,\
	$(error No C++ compiler was found. Install g++ or clang, or name one in CXX))\
$(if $(shell $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) and print(1)' 2>/dev/null),,\
	$(error Python 3.11 or later was not found. Install it, or name it in PYTHON))
endef
