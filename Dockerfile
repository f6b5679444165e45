# Targets: cpu (the default), cuda and ray. To skip compiling, add `--build-context wheel=<a folder with one wheel>`.
FROM debian:bookworm-slim AS python
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

# pip lives in a venv of its own, so that it stays out of the final images.
FROM python AS installer
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/pip && python3 -m venv --without-pip /opt/opserve
ENV PATH=/opt/pip/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/constraints.txt
COPY constraints.txt /

FROM installer AS compiler
RUN apt-get install --yes --no-install-recommends g++ python3-dev
COPY . /source
RUN pip wheel --no-deps --wheel-dir /dist /source

FROM scratch AS wheel
COPY --from=compiler /dist/ /

FROM installer AS cpu-packages
COPY --from=wheel / /dist/
RUN pip --python /opt/opserve/bin/python install "$(echo /dist/*.whl)[audio]"

FROM cpu-packages AS cuda-packages
RUN pip --python /opt/opserve/bin/python install "$(echo /dist/*.whl)[cuda]"

FROM cpu-packages AS ray-packages
RUN pip --python /opt/opserve/bin/python install "$(echo /dist/*.whl)[ray]"

FROM python AS runtime
RUN useradd --uid 10001 --user-group --home-dir /tmp opserve && install -d -o opserve -g opserve /data
COPY deploy/healthcheck.py /opt/healthcheck.py
ENV PATH=/opt/opserve/bin:$PATH OPSERVE_HOST=0.0.0.0 OPSERVE_DATA_DIR=/data HF_HOME=/data/huggingface
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["opserve"]
CMD ["serve"]

# NVIDIA's container runtime brings the driver. Triton builds its binding to that driver at run time, in C, and keeps
# it with its kernels in the home folder, /tmp.
FROM runtime AS cuda
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends gcc python3-dev && rm -rf /var/lib/apt/lists/*
USER 10001:10001
COPY --from=cuda-packages /opt/opserve /opt/opserve
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility OPSERVE_DEVICES=cuda:0,cpu
# GKE mounts the driver here, and leaves it to the image to look. PyTorch's build needs a driver for CUDA 13.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_REQUIRE_CUDA="cuda>=13.0"

# KubeRay's probes call wget, and it may start `ray` from a login shell, which resets PATH.
FROM runtime AS ray
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/* \
    && ln -s /opt/opserve/bin/ray /usr/local/bin/
USER 10001:10001
COPY --from=ray-packages /opt/opserve /opt/opserve
CMD ["cluster"]

FROM runtime AS cpu
COPY --from=cpu-packages /opt/opserve /opt/opserve
