# A Ray cluster for qbisect on your own machines, with Ray's cluster launcher. See docs/cluster.md.
#
#   ray up configs/cluster.yaml
#   ray dashboard configs/cluster.yaml    # forwards port 8265 over SSH
#
# Put in your hosts and your user. Each host needs ~/qbisect-env: a virtual environment with qbisect's dependencies,
# at the submitters' Ray version. `ray up` ends any other Ray on these hosts.
cluster_name: qbisect
auth_mode: token

provider:
  type: local
  head_ip: head.example
  worker_ips: [worker-1.example, worker-2.example]

auth:
  ssh_user: qbisect

head_start_ray_commands:
  - ~/qbisect-env/bin/ray stop
  # Drivers run on the head, and workers do not.
  - >-
    ~/qbisect-env/bin/ray start --head --port=6379 --num-cpus=0 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ~/qbisect-env/bin/ray stop
  # A host that has hb_mapper's environment in ~/hb-mapper-env offers it to the cluster.
  - >-
    export QBISECT_TOOLCHAIN=~/hb-mapper-env;
    if [ -x "$QBISECT_TOOLCHAIN/bin/hb_mapper" ]; then offers='{"hb_mapper": 1}'; else offers='{}'; fi;
    ~/qbisect-env/bin/ray start --address=$RAY_HEAD_IP:6379 --resources="$offers"
