# The server on a Ray cluster with GPUs: serve run serve_config.yaml
#
# Start Ray on every node with RAY_SERVE_ENABLE_HA_PROXY=1 and RAY_SERVE_THROUGHPUT_OPTIMIZED=1:
# Serve's default proxy is too slow for replies of this size. See docs/serving.md.

proxy_location: EveryNode

http_options:
  # For other machines, or replicas on several nodes, use 0.0.0.0 and set HACHIMIMT_API_KEY
  # where Ray starts.
  host: 127.0.0.1
  port: 8000

applications:
  - name: hachimi
    route_prefix: /
    import_path: hachimi_ray.serve.app:build
    # The flags of `hachimi serve`, with underscores. An unknown key is refused.
    args:
      model: stabilityai/stable-diffusion-xl-base-1.0
      gpus_per_replica: 1 # 0 runs on CPUs
      # Autoscaling. min_replicas: 0 frees the GPUs of an idle server.
      min_replicas: 1
      max_replicas: 4
      upscale_delay: 5
      downscale_delay: 300
