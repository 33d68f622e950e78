"""Writes the Slurm script for a training command."""

import shlex
import sys
from pathlib import Path

from alignment.errors import UserError
from alignment.jobs import output_dir
from alignment.launch import DEFAULT_PORT
from alignment.planning.display import plan_summary
from alignment.planning.planner import choose
from alignment.recipe.compose import Request

_SCRIPT = """\
#!/bin/bash
# Add your partition, account and time limit here or on the sbatch command line.
#SBATCH --job-name=alignment-{stage}
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node=1
#SBATCH {resources}
#SBATCH --mem={ram}G
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600

cd {cwd} || exit 1
address=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$(({port} + SLURM_JOB_ID % 1000))

# Ten minutes before the time limit, or on pre-emption, ask the run to save and leave.
trap 'mkdir -p -- "$run"; touch -- "$run/.stop"' USR1 TERM
run={run}
rm -f -- "$run/.stop"

srun --kill-on-bad-exit=1 bash -c 'exec "$@" "hw.node_rank=$SLURM_NODEID"' node \\
    {command} \\
    "hw.address=$address" "hw.port=$port" &
step=$!
# A trapped signal ends `wait` early.
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done

if [ -e "$run/.stop" ] && grep -qs '"status": "interrupted"' "$run/run.json"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def write_script(request: Request, file: Path, multirun: bool = False) -> int:
    if multirun:
        raise UserError("--slurm writes the script of one run. Write one for each value instead of --multirun.")
    folder = output_dir(request.compose()).resolve()
    recipe, plan = choose(request.compose)
    if not plan.fits:
        raise UserError(plan.refusal)
    if recipe.hw.is_detected and plan.device == "cpu":
        raise UserError("This machine has no card to plan for. Name the cluster's, as in hw=a100_80g hw.devices=8.")
    pinned = request.adding(f"hw.devices={plan.devices}", f"output_dir={folder}")
    cores = f"--cpus-per-task={4 * plan.devices}"
    script = _SCRIPT.format(
        stage=recipe.stage,
        nodes=plan.nodes,
        resources=cores if plan.device == "cpu" else f"--gpus-per-node={plan.devices} {cores}",
        ram=int(1.25 * plan.host_ram_gib) + 8,
        cwd=shlex.quote(str(Path.cwd())),
        port=DEFAULT_PORT,
        run=shlex.quote(str(folder)),
        command=shlex.join([sys.executable, "-m", "alignment", *pinned.arguments()]),
    )
    try:
        file.write_text(script)
    except OSError as error:
        raise UserError(f"Cannot write '{file}': {error.strerror}.") from None
    print(f"{plan_summary(recipe, plan)}\nSubmit it with: sbatch {shlex.quote(str(file))}")
    return 0
