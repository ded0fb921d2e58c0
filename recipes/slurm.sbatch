#!/usr/bin/env bash
# Starts Ray on a Slurm allocation and runs a command of `rlhf` there. Submit it from the workspace, with the virtual
# environment active on a disk that all nodes see:
#
#   sbatch slurm.sbatch check
#   sbatch slurm.sbatch run evaluate_ppo
#
# docs/clusters.md explains how the job stops, and says what has run under Slurm.
#SBATCH --job-name=rlhf --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --mem=0 --time=24:00:00
# The warning comes stop_grace_seconds before the time limit, and a minute more to end the run and requeue the job.
#SBATCH --requeue --signal=B:USR1@360 --open-mode=append
set -uo pipefail

# The first node runs this script, and so the driver.
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=${RAY_PORT:-6379}
address=$head:$port
nodes=$SLURM_JOB_NUM_NODES
launch=(python -m rlhf_core.cluster.launch)

ray_pid=
srun_pid=
driver_pid=
stop=

# Notes why the job stops, and has the driver save its step.
stop_for() {
  stop=$1
  [[ -z $driver_pid ]] || kill -TERM "$driver_pid" 2>/dev/null
}
trap 'stop_for warning' USR1
trap 'stop_for sigterm' TERM

# Ends Ray, requeues the job if Slurm has cut it short, and exits with the given status.
finish() {
  kill -KILL "$ray_pid" 2>/dev/null
  if [[ -n $srun_pid ]]; then
    kill -TERM "$srun_pid" 2>/dev/null
    kill -CONT "$srun_pid" 2>/dev/null
  fi
  # A job that was cancelled gets SIGTERM too, and must stay ended.
  if (($1 != 0)); then
    if [[ $stop == warning || $(scontrol show job "$SLURM_JOB_ID") == *" PreemptTime="[0-9]* ]]; then
      scontrol requeue "$SLURM_JOB_ID"
    fi
  fi
  exit "$1"
}

# Each job has its own token. It reaches the nodes in srun's environment, and `read` keeps it out of a `set -x` trace.
read -r RAY_AUTH_TOKEN < <(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

# Slurm's SIGTERM must not end Ray, which the save needs.
ray=("${launch[@]}" shielded ray start --block --disable-usage-stats)
"${ray[@]}" --head --port="$port" --include-dashboard=false &
ray_pid=$!
if ((nodes > 1)); then
  srun --nodes=$((nodes - 1)) --ntasks=$((nodes - 1)) --exclude="$head" --export=ALL "${ray[@]}" --address="$address" &
  srun_pid=$!
fi

until "${launch[@]}" joined "$address" "$nodes" 2>/dev/null; do
  [[ -z $stop ]] || finish 130
  for pid in $ray_pid $srun_pid; do
    kill -0 "$pid" 2>/dev/null || { echo "Ray did not start. Its error is above." >&2; finish 1; }
  done
  ((SECONDS < 600)) || { echo "Not all $nodes nodes joined Ray at $address within 10 minutes." >&2; finish 1; }
  sleep 5
done
[[ -z $stop ]] || finish 130

# srun answers SIGTERM by killing its tasks, even if it was started with that signal blocked or ignored. While it is
# suspended the signal waits, and its tasks run on.
[[ -z $srun_pid ]] || kill -STOP "$srun_pid"

rlhf "${@:-run}" --set "ray_address=$address" &
driver_pid=$!
# A signal ends `wait` early, so wait again while the driver saves its step.
while kill -0 "$driver_pid" 2>/dev/null; do wait "$driver_pid"; done
wait "$driver_pid"
finish $?
