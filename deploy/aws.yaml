# A cluster for `ray up` on AWS, with spot GPU workers that scale from none. It has not been run.
# Replace REGISTRY. The instance profile must be able to pull the image and to read and write the
# bucket. On the head it must also start instances, pass them this profile, and `ssm:GetParameters`.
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
  # Ray asks for NVIDIA's runtime, which shows no GPU unless told. It would size /dev/shm too small.
  worker_run_options: [--env=NVIDIA_VISIBLE_DEVICES=all, --shm-size=110g]
initialization_commands:
  - aws ecr get-login-password --region us-west-2 | docker login -u AWS --password-stdin REGISTRY

head_node_type: head
available_node_types:
  head:
    # No work runs here, so the driver has the machine to itself.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6in.2xlarge
      # The driver of Ray's own choice is older than the 580 that CUDA 13 needs.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: raymerge}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 400, VolumeType: gp3}}
  spot-gpus:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      # One H100 of 80 GB. Size it with `raymerge check JOB --gpu-gb … --memory-gb …`.
      InstanceType: p5.4xlarge
      ImageId: *image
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
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=100000000000
