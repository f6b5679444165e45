# The engine's tests on an emulated Arm processor, from an x86 Linux. It needs micromamba, CMake, and Debian's
# g++-aarch64-linux-gnu and qemu-user.

ARM := $(abspath build/arm)
# Neoverse N1, as in Graviton2 and Ampere Altra, has dot products and nothing later. A cortex-a72 has none.
ARM_CPU ?= neoverse-n1
ARM_TESTS ?= tests/arm tests/engine

# Emulation is too slow for the tests of deadlines.
UNTIMED := not stops_soon and not test_deadlines

.PHONY: test-arm

test-arm: $(ARM)/site/.installed
	cmake -S engine/native -B $(ARM)/native -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DPython_EXECUTABLE=$(ARM)/python \
	  -DPython_INCLUDE_DIR=$(ARM)/conda/include/python3.11 \
	  -Dnanobind_DIR=$(ARM)/site/nanobind/cmake >/dev/null
	cmake --build $(ARM)/native --parallel $$(nproc) >/dev/null
	rm -rf $(ARM)/site/opserve $(ARM)/site/opserve_engine
	cp -r clients/python/opserve engine/opserve_engine $(ARM)/site
	cmake --install $(ARM)/native --prefix $(ARM)/site >/dev/null
	QEMU_CPU=$(ARM_CPU) $(ARM)/python -m pytest --confcutdir tests/engine -m "not model" -k "$(UNTIMED)" \
	  --numprocesses $$(nproc) --maxprocesses 8 --dist worksteal $(ARM_TESTS) $(ARGS)

# It gives its own path as the program's name, so that the processes that it starts are emulated too.
$(ARM)/python:
	micromamba create --quiet --yes --prefix $(ARM)/conda --platform linux-aarch64 --channel conda-forge python=3.11
	printf '#!/bin/sh\nexport PYTHONHOME=%s PYTHONPATH=%s\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$$0" %s "$$@"\n' \
	  $(ARM)/conda $(ARM)/site $(ARM)/conda/bin/python >$@
	chmod +x $@

$(ARM)/site/.installed: clients/python/pyproject.toml constraints.txt | $(ARM)/python $(BIN)/pip
	$(INSTALL) --upgrade --target $(ARM)/site --python-version 3.11 --only-binary :all: \
	  $(patsubst %,--platform manylinux%_aarch64,2014 _2_27 _2_28) \
	  ./clients/python hypothesis nanobind prometheus-client pydantic-settings pytest pytest-xdist
	@touch $@
