# A Ray cluster on AWS, with a CPU head node and GPU spot workers that scale from zero. See docs/clusters.md.
# This file is checked against Ray's schema, but has not run on a cloud.
# Before `ray up cluster.yaml`, fill in ImageId, create the two instance profiles, and raise the EC2 quota
# "All G and VT Spot Instance Requests". It is 0 in a new account, and each worker needs 8 vCPUs.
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
  head_image: rayproject/ray:2.61.0-py311-cpu
  worker_image: rayproject/ray:2.61.0-py311-gpu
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
  ~/requirements.txt: jobs/requirements.txt

initialization_commands:
  - sudo install -d -o 1000 /opt/dlami/nvme/cache

# Install only the dependencies, because each job uploads the code. Triton needs a C compiler.
setup_commands:
  - pip install --requirement ~/requirements.txt
head_setup_commands:
  - pip install boto3==1.45.8
worker_setup_commands:
  - command -v gcc || (sudo apt-get update && sudo apt-get install --yes gcc libc6-dev)

# The security group allows only SSH from outside, and the dashboard listens on loopback.
# Use `ray dashboard cluster.yaml` to open a tunnel to it.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
