# docker or buildah. By default Docker, if its engine answers.
BUILDER ?= $(shell docker info >/dev/null 2>&1 && echo docker || echo buildah)

# Ray asks cloud metadata and public DNS addresses, so it runs where there is only loopback. The PID namespace ends
# whatever it leaves behind.
ISOLATED = unshare $(if $(filter 0,$(shell id -u)),,--map-root-user) --net --pid --mount-proc --kill-child \
	sh -c 'ip link set lo up && "$$@"' sh

.PHONY: test-image test-ray bench-ray

# Builds and runs the CPU image, and checks the compose file, the manifests and the dashboard.
test-image: $(VENV)/.deploy
	BUILDER=$(BUILDER) WHEEL=$(WHEEL) $(BIN)/pytest -rsP tests/deploy/test_image.py tests/deploy/test_configs.py $(ARGS)

test-ray: $(VENV)/.ray $(VENV)/.deploy
	$(ISOLATED) $(BIN)/pytest tests/deploy/test_ray.py $(ARGS)

# What Ray's proxy adds to a call.
bench-ray: $(VENV)/.ray
	$(ISOLATED) $(BIN)/python -m tests.deploy.hops

# pip takes the opserve that is installed, and adds its extra.
$(VENV)/.ray: $(VENV)/.project
	$(INSTALL) "opserve[ray]"
	@touch $@
