# The image for jobs and for the server, on one machine or on KubeRay. It has been linted, but not built.
#   docker build --tag hachimi-ray .                               for NVIDIA GPUs with driver 580 or later
#   docker build --tag hachimi-ray:cpu --build-arg DEVICE=cpu .    for CPUs only, which is much smaller
ARG DEVICE=gpu
FROM rayproject/ray:2.61.0-py311-${DEVICE}
ARG DEVICE

# Triton needs a C compiler. Ubuntu removes superseded versions from its archive, so a pin would break the build.
USER 0
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner=ray /cache
USER 1000

# PyPI's torch brings the CUDA libraries. The CPU build of the same version also satisfies the pin.
COPY jobs/requirements.txt /tmp/requirements.txt
RUN if [ "$DEVICE" = cpu ]; then \
        pip install --no-cache-dir --no-deps --index-url https://download.pytorch.org/whl/cpu torch==2.13.0; \
    fi \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt

COPY pyproject.toml README.md LICENSE /tmp/source/
COPY hachimi_ray /tmp/source/hachimi_ray
RUN pip install --no-cache-dir --no-deps /tmp/source/

WORKDIR /home/ray
COPY jobs/*.py jobs/

# Mount a volume at /cache to keep the downloaded models.
ENV HACHIMIMT_CACHE=/cache/hachimi HF_HUB_CACHE=/cache/hub RAY_USAGE_STATS_ENABLED=0

# On this address, the server refuses to start without HACHIMIMT_API_KEY.
EXPOSE 8000
CMD ["hachimi", "serve", "--host", "0.0.0.0"]
