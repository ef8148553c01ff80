# A Ray cluster on AWS, with a CPU head node and GPU spot workers that scale from zero.
# Follow the steps in docs/clusters.md before `ray up cluster.yaml`: they fill in ImageId, and create the two instance
# profiles and ~/hachimi-cluster.env. This file is tested against a mock of AWS, and has not run on a cloud.
cluster_name: hachimi
auth_mode: token
max_workers: 16
upscaling_speed: 4.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: ray
  # The head uses `image`. Ray's autoscaler can't set up a worker without that key, so don't rename it to head_image.
  image: rayproject/ray:2.61.0-py311-cpu
  worker_image: rayproject/ray:2.61.0-py311-gpu
  worker_run_options:
    - --gpus all
  run_options:
    - --ulimit nofile=65536:65536
    # The model cache is on the instance's own NVMe disk, which the AMI mounts.
    - --volume /opt/dlami/nvme/cache:/cache
    - --env HACHIMIMT_CACHE=/cache/hachimi
    - --env HF_HUB_CACHE=/cache/hub
    # These turn on Serve's fast proxy, which serve_config.yaml needs.
    - --env RAY_SERVE_ENABLE_HA_PROXY=1
    - --env RAY_SERVE_THROUGHPUT_OPTIMIZED=1
    # Drop a client that stops reading, and let long requests finish when the proxy reloads.
    - --env RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S=20
    - --env RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=600
    # On a busy node, give the proxy time to start, and don't let other programs starve the encoders.
    - --env RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S=120
    - --env RAY_worker_niceness=0

head_node_type: head

# Each node type states its resources, so that a job knows to wait for GPUs before any worker has started.
available_node_types:
  head:
    resources: {CPU: 8}
    node_config:
      InstanceType: m6id.2xlarge
      IamInstanceProfile: {Name: hachimi-head}
      # A "Deep Learning Base OSS Nvidia Driver GPU AMI" of your region, with driver 580 or later.
      ImageId: &image ami-FILL-IN
      BlockDeviceMappings: &root_disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3}
  # Two instance types give access to two pools of spot capacity. Each actor picks a batch size for its own GPU.
  l4_spot:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config: &spot_worker
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: hachimi-worker}
      ImageId: *image
      BlockDeviceMappings: *root_disk
  a10g_spot:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *spot_worker
      InstanceType: g5.2xlarge

file_mounts:
  # HACHIMIMT_API_KEY and HF_TOKEN. It travels over SSH, and is kept outside the checkout, which every job uploads.
  ~/hachimi-cluster.env: ~/hachimi-cluster.env
  ~/requirements.txt: jobs/requirements.txt
  ~/source/hachimi_ray: hachimi_ray
  ~/source/LICENSE: LICENSE
  ~/source/pyproject.toml: pyproject.toml
  ~/source/README.md: README.md
rsync_exclude: [__pycache__]

initialization_commands:
  - sudo install -d -o 1000 /opt/dlami/nvme/cache

# The server runs the package that is installed here. A job runs the code that it uploads. Triton needs a C compiler.
setup_commands:
  - pip install --requirement ~/requirements.txt
  - pip install --no-deps ~/source
head_setup_commands:
  - pip install boto3==1.45.8
worker_setup_commands:
  - command -v gcc || (sudo apt-get update && sudo apt-get install --yes gcc libc6-dev)

# The security group allows only SSH from outside, and the dashboard listens on loopback.
# Use `ray dashboard cluster.yaml` to open a tunnel to it.
head_start_ray_commands:
  - ray stop
  - >-
    set -a && . ~/hachimi-cluster.env && set +a &&
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - >-
    set -a && . ~/hachimi-cluster.env && set +a &&
    ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --metrics-export-port=8080 --disable-usage-stats
