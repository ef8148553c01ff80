# Runs one extraction on its own Ray cluster. It needs KubeRay 1.6 or later. See docs/clusters.md.
# This file is checked offline, but has not run on Kubernetes.
# Fill in the image, the bucket and the service account.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hachimi-extract
spec:
  entrypoint: >-
    hachimi extract s3://my-bucket/captions/ --out s3://my-bucket/embeddings --actors 1:16 --gpus-per-actor 1
  # A retry starts a new cluster and resumes from the shards already written.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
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
          serviceAccountName: hachimi
          restartPolicy: Never
          containers:
            - name: ray-head
              image: &image registry.example.com/hachimi-ray:0.2.0
              env: &env
                # Only gated models need it.
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hachimi-hub-token, key: token, optional: true}
              resources:
                requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 20Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: cache, mountPath: /cache}
          volumes: &volumes
            - {name: cache, emptyDir: {}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: hachimi
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  requests: {cpu: "6", memory: 24Gi, ephemeral-storage: 20Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
