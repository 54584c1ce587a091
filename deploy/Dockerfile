# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t lapstrake:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t lapstrake:cuda .
FROM python:3.11-slim-bookworm AS base
ARG TORCH=2.13.0
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/etc/lapstrake/constraints.txt
# A volume at /models keeps the downloads and the compiled kernels.
ENV HF_HOME=/models NUMBA_CACHE_DIR=/models/kernels/numba TRITON_CACHE_DIR=/models/kernels/triton
# A RayService with no readiness probe of its own gets one that runs wget. Numba's threads need libgomp.
RUN apt-get update && apt-get install -y --no-install-recommends wget libgomp1 && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 lapstrake && install -d -o lapstrake -g lapstrake /models
# Ray's head would report its usage, and without this file ask the clouds' metadata addresses.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
RUN echo '{}' > /home/lapstrake/ray_bootstrap_config.yaml
COPY constraints.txt /etc/lapstrake/
WORKDIR /home/lapstrake
EXPOSE 8000
CMD ["lapstrake", "serve", "ibm-granite/granite-3.1-1b-a400m-instruct", "--host", "0.0.0.0"]

FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM base AS cuda
# Triton compiles its launchers at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install torch==$TORCH
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install /wheel/*.whl
# Some clusters mount the driver's libraries here.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:1000

FROM base AS cpu
# torch goes first and alone, so that no other package picks its build.
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch==$TORCH
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install /wheel/*.whl
USER 1000:1000
