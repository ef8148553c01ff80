# Runs the HTTP server. It needs KubeRay 1.6 or later. See docs/clusters.md.
# This file is checked offline, but has not run on Kubernetes.
# Fill in the image, and create the Secret hachimi-api-key and the PersistentVolumeClaim hachimi-models.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: hachimi
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0 # the pods' own addresses, behind the Service hachimi-serve-svc
      port: 8000
    applications:
      - name: hachimi
        route_prefix: /
        import_path: hachimi_ray.serve.app:build
        args:
          checkpoint: # Requests choose a model by name. The first is the default.
            - base=stabilityai/stable-diffusion-xl-base-1.0
            - refiner=stabilityai/stable-diffusion-xl-refiner-1.0
            - anime=/models/checkpoints/anime.safetensors
          lora_dir: /models/loras
          models_mb: 8192 # per replica
          gpus_per_replica: 1
          cpus_per_replica: 4 # of a worker's 6
          min_replicas: 1
          max_replicas: 4
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray-head
              image: &image registry.example.com/hachimi-ray:0.2.0
              env: &env
                - name: HACHIMIMT_API_KEY
                  valueFrom:
                    secretKeyRef: {name: hachimi-api-key, key: key}
                # Only gated models need it.
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hachimi-hub-token, key: token, optional: true}
                # Serve's default proxy is too slow for replies of this size.
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                # Drop a client that stops reading, and let long requests finish when the proxy reloads.
                - {name: RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S, value: "20"}
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "600"}
                # On a busy node, give the proxy time to start, and don't let other programs starve the encoders.
                - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "120"}
                - {name: RAY_worker_niceness, value: "0"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                # Scrape this port of every pod. Unlike the server's /metrics, it lets the server scale to zero.
                - &metrics {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 20Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts: &mounts
                - {name: cache, mountPath: /cache}
                - {name: models, mountPath: /models, readOnly: true}
          volumes: &volumes
            - {name: cache, emptyDir: {}}
            # Every pod mounts it, so its access mode must be ReadOnlyMany or ReadWriteMany.
            - {name: models, persistentVolumeClaim: {claimName: hachimi-models, readOnly: true}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env: *env
                ports:
                  - {name: serve, containerPort: 8000}
                  - *metrics
                resources:
                  requests: {cpu: "6", memory: 24Gi, ephemeral-storage: 20Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
