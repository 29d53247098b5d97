# A small on-demand head and up to eight GPU spot workers, which start when there is work. From the project root:
#   pip install boto3 && ray up harness/cluster/aws.yaml
# Set both ImageId values to your region's Deep Learning Base GPU image (Ubuntu 24.04), and DATA_BUCKET to your data.
# No worker can launch until the head's role has iam:PassRole. Grant it once per account, after the first `ray up`:
#   aws iam put-role-policy --role-name ray-autoscaler-v1 --policy-name commem-pass-role \
#     --policy-document file://harness/cluster/aws-pass-role.json
cluster_name: commem
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the head runs the driver and stores results, and runs no worker
    node_config:
      InstanceType: m6i.xlarge
      ImageId: IMAGE_ID
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]
  gpu_spot:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: IMAGE_ID
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: ray-autoscaler-v1}  # the head's role, so that workers can read the bucket
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]

file_mounts:
  ~/commem-harness: .
  ~/.ray/auth_token: ~/.ray/auth_token  # create it with: ray get-auth-token --generate
rsync_exclude: ["**/.venv", "**/results"]
rsync_filter: [.gitignore]
cluster_synced_files: [~/commem-versions]  # copied from the head to each worker

setup_commands:
  - test -d ~/commem-venv || (sudo apt-get update && sudo apt-get install -y python3-venv)
  - aws s3 sync --quiet s3://DATA_BUCKET ~/data
head_setup_commands:
  - bash ~/commem-harness/harness/cluster/install.sh head boto3
worker_setup_commands:
  - bash ~/commem-harness/harness/cluster/install.sh worker boto3

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
