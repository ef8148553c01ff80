# The image for rayjob.yaml and rayservice.yaml. Build it from the root of the repository:
#   docker build --file examples/kuberay/Dockerfile --tag registry.example.com/hachimi-ray:0.1.0 .
FROM rayproject/ray:2.61.0-py311-gpu

# Triton needs a C compiler.
RUN sudo apt-get update && sudo apt-get install --yes gcc libc6-dev && sudo rm -rf /var/lib/apt/lists/*

COPY jobs/requirements.txt /tmp/requirements.txt
RUN pip install --no-cache-dir --requirement /tmp/requirements.txt

COPY --chown=ray pyproject.toml README.md LICENSE /tmp/source/
COPY --chown=ray hachimi_ray /tmp/source/hachimi_ray
RUN pip install --no-cache-dir --no-deps /tmp/source

# rayjob.yaml and rayservice.yaml mount a volume on the node's disk at /cache.
ENV HACHIMIMT_CACHE=/cache/hachimi HF_HUB_CACHE=/cache/hub RAY_USAGE_STATS_ENABLED=0
