# Each target sets up what it needs, given Python 3.11+ and a C++20 compiler.
PYTHON ?= python3
VENV ?= .venv
# A wheel to install instead of building this checkout.
WHEEL ?=
# Flags for the target's command, as in `make serve ARGS="--port 9000"`.
ARGS ?=

BIN := $(VENV)/bin
# Only errors are shown.
INSTALL := $(BIN)/pip install --quiet --quiet --disable-pip-version-check --constraint constraints.txt
PROJECT := $(if $(WHEEL),"$(WHEEL)[audio]",--config-settings build-dir=build --editable ".[audio]")

# The tests start many servers, and each would otherwise compile all of its Python again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-models test-browser lint docs bench soak

serve: $(VENV)/.project
	$(BIN)/opserve serve $(ARGS)

# The tests often wait for a server, so one process more than there are cores keeps them busy.
# `make test ARGS="-n 0"` runs in one, as a debugger needs.
test: $(VENV)/.test
	$(BIN)/pytest -m "not model" --numprocesses $$(($$(getconf _NPROCESSORS_ONLN) + 1)) \
	  --maxprocesses 8 --dist worksteal $(ARGS)

# The tests that download a model, or need PyTorch or matplotlib.
test-models: $(VENV)/.test $(VENV)/.models
	$(BIN)/pytest tests/models tests/onnx_import/test_minilm.py tests/engine/test_batching_models.py \
	  tests/sdk/test_examples.py --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

# The pages, in the `chromium` and `chromedriver` on PATH.
test-browser: $(VENV)/.test $(VENV)/.browser
	$(BIN)/pytest tests/browser $(ARGS)

lint: $(VENV)/.lint $(VENV)/.test $(VENV)/.models
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy benchmarks examples
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror engine/native/*.h engine/native/*.cpp engine/native/kernels/*

# What is generated from the op records.
docs: $(VENV)/.project
	$(BIN)/python docs/generate_ops.py
	$(BIN)/python clients/python/generate_ops.py

bench: $(VENV)/.bench $(VENV)/.models
	$(INSTALL) --no-deps nncf openvino  # without their telemetry package
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.test
	$(BIN)/python -m tests.soak $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) --upgrade "pip>=25.1"

$(VENV)/.project: pyproject.toml constraints.txt $(wildcard engine/native/*.* engine/native/kernels/*) | $(BIN)/pip
	@echo "Installing opserve. Compiling its kernels takes a minute or two."
	@$(INSTALL) $(PROJECT)
	@touch $@

# A dependency group of pyproject.toml.
$(VENV)/.%: $(VENV)/.project
	@echo "Installing the dependency group $*."
	@$(INSTALL) --group $*
	@touch $@

include $(wildcard make/*.mk)
