# Machines that you reach over SSH. Fill in the addresses and the user, then, from the project root:
#   ray up harness/cluster/ssh.yaml
# Every machine needs Python 3.14, rsync, and the data at the same path. A worker whose Python patch release differs
# from the head's downloads the head's with uv.
# `ray up` and `ray down` run `ray stop`, which ends all of this user's Ray processes on those machines.
cluster_name: commem

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]

auth:
  ssh_user: USER

file_mounts:
  ~/commem-harness: .
  ~/.ray/auth_token: ~/.ray/auth_token  # create it with: ray get-auth-token --generate
rsync_exclude: ["**/.venv", "**/results"]
rsync_filter: [.gitignore]
cluster_synced_files: [~/commem-versions]  # copied from the head to each worker

setup_commands: []
head_setup_commands:
  - bash ~/commem-harness/harness/cluster/install.sh head
worker_setup_commands:
  - bash ~/commem-harness/harness/cluster/install.sh worker

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
