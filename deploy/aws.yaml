# A cluster for `ray up` on AWS, with spot GPU workers that scale from none. It has not been run.
# Replace REGISTRY. The instance profile must be able to read and write the bucket, and on the
# head also to start instances and pass them this profile.
cluster_name: raymerge
# `ray up` sends the token in ~/.ray/auth_token to the nodes.
auth_mode: token
max_workers: 16
idle_timeout_minutes: 3
upscaling_speed: 16

provider:
  type: aws
  region: us-west-2
  # A spot instance can't be stopped, only ended.
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/raymerge
  container_name: raymerge

head_node_type: head
available_node_types:
  head:
    # No work runs here, so the driver has the machine to itself.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6in.2xlarge
      IamInstanceProfile: {Name: raymerge}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 400, VolumeType: gp3}}
  spot-gpus:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      # One GPU of 48 GB. Size it with `raymerge check JOB --gpu-gb … --memory-gb …`.
      InstanceType: g6e.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: raymerge}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 400, VolumeType: gp3}}

# The image has everything.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The launcher's security group lets in only SSH, through which `ray dashboard` tunnels.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
