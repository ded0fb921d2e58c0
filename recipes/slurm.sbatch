#!/usr/bin/env bash
# Starts Ray on a Slurm allocation and runs a command of `rlhf` there. Submit it from the workspace, with the virtual
# environment active on a disk that all nodes see:
#
#   sbatch slurm.sbatch check
#   sbatch slurm.sbatch run evaluate_ppo
#
# It has NOT been run under Slurm. Its handling of signals is tested with stand-ins for srun, scontrol and Ray.
#SBATCH --job-name=rlhf --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --mem=0 --time=24:00:00
# The warning comes stop_grace_seconds before the time limit, and a minute more because Slurm may be that late.
#SBATCH --requeue --signal=B:USR1@360 --open-mode=append
set -uo pipefail

# The first node runs this script, and so the driver.
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$head:${RAY_PORT:-6379}
nodes=$SLURM_JOB_NUM_NODES

# Slurm's SIGTERM must not end Ray, which the save needs. Slurm kills Ray when this script ends.
ray=(env --block-signal=TERM,HUP ray start --block --disable-usage-stats)
"${ray[@]}" --head --port="${address##*:}" --include-dashboard=false &
if ((nodes > 1)); then
  srun --nodes=$((nodes - 1)) --ntasks=$((nodes - 1)) --exclude="$head" "${ray[@]}" --address="$address" &
fi

joined="import ray, sys; ray.init(sys.argv[1]); sys.exit(sum(n['Alive'] for n in ray.nodes()) < int(sys.argv[2]))"
until python -c "$joined" "$address" "$nodes" 2>/dev/null; do
  ((SECONDS < 600)) || { echo "Not all $nodes nodes joined Ray at $address within 10 minutes." >&2; exit 1; }
  sleep 5
done

rlhf "${@:-run}" --set "ray_address=$address" &
command=$!
warned=false
trap 'warned=true; kill -TERM $command' USR1
trap 'kill -TERM $command' TERM
# A signal ends `wait` early, so wait again while the command saves its step.
while kill -0 $command 2>/dev/null; do wait $command; done
wait $command
status=$?

# A job that was cancelled gets SIGTERM too, and must stay ended.
if ((status != 0)) && { $warned || scontrol show job "$SLURM_JOB_ID" | grep -q ' PreemptTime=[0-9]'; }; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
