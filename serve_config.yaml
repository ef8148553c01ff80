# Runs the server on a Ray cluster with GPUs. On the cluster of cluster.yaml, start it with
# `serve deploy serve_config.yaml` (see docs/clusters.md).
#
# On a cluster of your own, install the package on every node, and start Ray there with HACHIMIMT_API_KEY and the
# variables in docs/clusters.md.
#
# For metrics, pass --metrics-export-port=8080 to `ray start` and scrape that port on every node. A scrape of the
# server's own /metrics is a request, so it would keep the server from scaling to zero.

proxy_location: EveryNode

http_options:
  # The proxy reaches replicas on other nodes at this address too, so it needs HACHIMIMT_API_KEY.
  # On a single machine, 127.0.0.1 accepts only that machine's requests, and needs no key.
  host: 0.0.0.0
  port: 8000

applications:
  - name: hachimi
    route_prefix: /
    import_path: hachimi_ray.serve.app:build
    # These are the flags of `hachimi serve`, written with underscores. An unknown key is an error.
    args:
      model: stabilityai/stable-diffusion-xl-base-1.0
      # More models and LoRAs, which requests choose by name. Every node needs these paths.
      # checkpoint:
      #   - refiner=stabilityai/stable-diffusion-xl-refiner-1.0
      #   - anime=/models/checkpoints/anime.safetensors
      # lora_dir: /models/loras
      # models_mb: 8192 # Beyond this, a replica unloads the models that it has used least recently.
      gpus_per_replica: 1 # Use 0 to run on CPUs.
      # CPU replicas divide all the cores, unless you set this. Set it to leave cores for other applications.
      # cpus_per_replica: 4
      # Autoscaling. With `min_replicas: 0`, an idle server releases its GPUs.
      min_replicas: 1
      max_replicas: 4
      upscale_delay: 5
      downscale_delay: 300
