#!/usr/bin/env bash
# One Ray cluster over several nodes (docs/slurm.md). With the project's environment active:
#   sbatch harness/cluster/ray.sbatch lr_ablation --datasets eurosat
# Keep --exclusive: `ray symmetric-run` ends with `ray stop`, which ends all your Ray processes on its nodes.
#SBATCH --job-name=commem --nodes=2 --gpus-per-node=4 --time=4:00:00
#SBATCH --exclusive --mem=0 --ntasks-per-node=1 --requeue --signal=B:USR1@120 --open-mode=append
if [ "$1" = evaluate ]; then command=$1; shift; else command=sweep; fi
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1  # the time limit is near

port=$(python -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])') &&
    RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())') &&
    RAY_ADDRESS=$(python -m harness.cluster.head_address):$port &&
    RAY_TMPDIR=$(mktemp -d /tmp/commem-XXXXXXXX) || exit
export RAY_ADDRESS RAY_AUTH_TOKEN RAY_TMPDIR RAY_AUTH_MODE=token RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT=300
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=nowhere no_grpc_proxy=localhost,0.0.0.0/0
log=slurm-$SLURM_JOB_ID-ray.out ready_file=$RAY_TMPDIR/ready  # the cluster runs until $ready_file is removed
trap 'rm -f "$ready_file"; wait; srun rm -rf "$RAY_TMPDIR" &>> "$log"; rm -rf "$RAY_TMPDIR"' EXIT

run_node() {  # arguments: the ready file and the head's port
    if [ "$SLURM_NODEID" = 0 ]; then
        export COMMEM_REAL_HOME=$HOME PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local} HOME=$RAY_TMPDIR
        echo '{}' > "$RAY_TMPDIR/ray_bootstrap_config.yaml"  # without it, Ray queries cloud metadata endpoints
        head_options=(--include-dashboard=False "--ray-client-server-port=$(($2 - 1))")
        trap 'scancel --signal=KILL "$SLURM_JOB_ID.$SLURM_STEP_ID"' EXIT  # the other nodes exit with the head
    else mkdir -m 700 "$RAY_TMPDIR"; fi
    # If this job is killed, the lock is released, and the next job on this node removes the directory.
    exec 9> "$RAY_TMPDIR/pending.lock" && flock 9 && mv "$RAY_TMPDIR/pending.lock" "$RAY_TMPDIR/owner-$(hostname).lock"
    python -c 'from harness.distributed import scratch; scratch.remove_stale_directories("/tmp")'
    ray symmetric-run --address "$RAY_ADDRESS" --min-nodes "$SLURM_JOB_NUM_NODES" "${head_options[@]}" \
        --num-cpus="$(python -c 'from harness.execution.resources import count_cores; print(count_cores())')" \
        --num-gpus="${SLURM_GPUS_ON_NODE:-0}" --object-store-memory=$((2 ** 30)) \
        --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 \
        -- bash -c "trap '' TERM; touch $1; while [ -e $1 ]; do sleep 1; done"
}
# Ray starts with SIGTERM blocked: its workers must survive that signal to save their checkpoints.
block_sigterm='import os, signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [15]); os.execvp("bash", sys.argv[1:])'
srun --export=ALL --cpu-bind=none python -c "$block_sigterm" \
    bash -c "$(declare -f run_node); run_node $ready_file $port" &>> "$log" &
until [ -e "$ready_file" ]; do
    kill -0 $! 2> /dev/null || { echo "error: Ray did not start; see $log." >&2; exit 1; }
    sleep 1
done

# The command runs here, not inside symmetric-run, which forwards no signal and exits with 0 if Ray fails.
python -m "harness.$command" "$@" --address auto &
trap 'kill $!' TERM
while kill -0 $! 2> /dev/null; do wait $!; done  # a trapped signal interrupts `wait`
wait $!
