# The CUDA backend's tests and benchmark: see docs/internals/cuda.md.

# For a host with no network: the folder that `make cuda-wheels` filled. PyTorch and Triton are then $(PYTHON)'s own.
WHEELS ?=
# The Python of that host.
WHEELS_PYTHON ?= 3.12

.PHONY: test-cuda bench-cuda cuda-wheels

ifeq ($(WHEELS),)
CUDA_READY := $(VENV)/.triton
CUDA_PYTHON := $(BIN)/python
else
CUDA_SITE := $(abspath build/cuda-site)
CUDA_READY := $(CUDA_SITE)/.installed
CUDA_PYTHON := PYTHONPATH=$(CUDA_SITE) $(PYTHON)
CUDA_SELECTION := -m "not model"

$(CUDA_READY): pyproject.toml $(shell find engine service clients -name '*.py' -o -name '*.cpp' -o -name '*.h')
	$(PYTHON) -m pip install --quiet --no-index --find-links $(WHEELS) --upgrade --target $(CUDA_SITE) \
	  $(if $(WHEEL),$(WHEEL),--config-settings build-dir=build/cuda-native .) pytest pytest-xdist
	@touch $@
endif

test-cuda: $(CUDA_READY)
	$(CUDA_PYTHON) -m pytest tests/cuda --numprocesses $$(nproc) --maxprocesses 8 --dist worksteal $(CUDA_SELECTION) $(ARGS)

bench-cuda: $(CUDA_READY)
	$(CUDA_PYTHON) -m benchmarks.cuda $(ARGS)

# A CUDA build of PyTorch brings the Triton that it was made for, so constraints.txt cannot pin one. This is the one
# that the pinned PyTorch requires.
$(VENV)/.triton: $(VENV)/.cuda
	$(BIN)/python -c "import triton" 2>/dev/null || $(INSTALL) triton==3.7.1
	@touch $@

cuda-wheels: | $(BIN)/pip
	mkdir -p build
	$(BIN)/python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb')); \
	  print(*p['build-system']['requires'], *p['project']['dependencies'], sep='\n')" > build/cuda-wheels.txt
	$(BIN)/pip download --quiet --constraint constraints.txt --only-binary :all: --python-version $(WHEELS_PYTHON) \
	  --dest build/cuda-wheels --requirement build/cuda-wheels.txt pytest pytest-xdist
