"""Writes the Slurm script for a training command."""

import os
import shlex
import sys
from pathlib import Path

from alignment.errors import UserError
from alignment.planning.display import plan_summary
from alignment.planning.plan import Plan
from alignment.planning.planner import choose
from alignment.recipe.compose import Request
from alignment.recipe.schema import Recipe
from alignment.running.jobs import output_dir, placed, with_images
from alignment.running.launch import DEFAULT_PORT
from alignment.specs.registry import PLUGINS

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
#SBATCH --signal=B:USR1@{warning}

cd {cwd} || exit 1
{plugins}address=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$(({port} + SLURM_JOB_ID % 1000))
# Slurm 22.05 to 23.02 does not pass --cpus-per-task on to srun.
export SRUN_CPUS_PER_TASK=${{SLURM_CPUS_PER_TASK:-{cores}}}
run={run}
rm -f -- "$run/.stop" "$run/.failure"

job_has() {{ scontrol show job "$SLURM_JOB_ID" | grep -Eq "$1"; }}
saved() {{ ls -d -- "$run"/checkpoints/step-* "$run/model" 2>/dev/null; }}
saved_before=$(saved)

# USR1 is the warning before the time limit. TERM means that Slurm is ending the job, as after scancel.
heard=
on_term() {{
    heard=TERM
    # The warning was too short. A job that has saved nothing would only meet the same end again.
    if job_has Reason=TimeLimit && [ "$(saved)" != "$saved_before" ]; then scontrol requeue "$SLURM_JOB_ID"; fi
}}
trap 'heard=${{heard:-USR1}}' USR1
trap on_term TERM

srun --kill-on-bad-exit=1 bash -c 'exec "$@" "hw.node_rank=$SLURM_NODEID"' node \\
    {command} \\
    "hw.address=$address" "hw.port=$port" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    # Asked again and again, since a run that is still starting clears the request as an old one.
    if [ -n "$heard" ]; then mkdir -p -- "$run" && touch -- "$run/.stop"; fi
    sleep 1
done
wait "$step"
status=$?

# When one node fails, srun kills the others, and its status is then theirs.
if [ "$status" -gt 2 ] && [ -e "$run/.failure" ]; then exit 1; fi
# 75: the run has saved. 143: TERM came before or after training. 137: srun killed a node that was slow to leave.
case $status in
    75 | 143) ;;
    137) grep -qs '"status": "interrupted"' "$run/run.json" || exit "$status" ;;
    *) exit "$status" ;;
esac
# Slurm has already settled what becomes of a job that is no longer running.
if job_has 'JobState=(COMPLETING|CANCELLED|PENDING|TIMEOUT)'; then exit "$status"; fi
# When a pre-empted job's GraceTime begins, Slurm signals the run and not this script.
if [ "$heard" = USR1 ] || job_has 'PreemptTime=[^N]'; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
"""
# Time to finish a step and save. A large checkpoint gets enough to be written and read back at 1 GiB a second.
_WARNING_SECONDS, _SECONDS_PER_GIB = 600, 2


def cluster_plan(request: Request) -> tuple[Recipe, Plan]:
    recipe, plan = choose(with_images(request).compose)
    if not plan.fits:
        raise UserError(plan.refusal)
    if recipe.hw.is_detected and plan.device == "cpu":
        raise UserError("This machine has no GPU to plan for. Name the cluster's, as in hw=a100_80g hw.devices=8.")
    return recipe, plan


def resources(plan: Plan) -> dict[str, int]:
    """What a node needs, by submitit's names."""
    return {
        "gpus_per_node": 0 if plan.device == "cpu" else plan.devices,
        "cpus_per_task": 4 * plan.devices,
        "mem_gb": int(1.25 * plan.most_host_ram_gib) + 8,
        "signal_delay_s": max(_WARNING_SECONDS, round(_SECONDS_PER_GIB * plan.checkpoint_gib)),
    }


def write_script(request: Request, file: Path, multirun: bool = False) -> int:
    if multirun:
        raise UserError(
            "--slurm writes the script of one run. For a sweep, use hydra/launcher=submitit_slurm in its place."
        )
    folder = output_dir(placed(request).compose()).resolve()
    recipe, plan = cluster_plan(request)
    pinned, needs = request.adding(f"hw.devices={plan.devices}", f"output_dir={folder}"), resources(plan)
    gpus = f"--gpus-per-node={plan.devices} " if needs["gpus_per_node"] else ""
    script = _SCRIPT.format(
        stage=recipe.stage,
        nodes=plan.nodes,
        resources=f"{gpus}--cpus-per-task={needs['cpus_per_task']}",
        cores=needs["cpus_per_task"],
        warning=needs["signal_delay_s"],
        ram=needs["mem_gb"],
        cwd=shlex.quote(str(Path.cwd())),
        plugins=f"export {PLUGINS}={shlex.quote(os.environ[PLUGINS])}\n" if PLUGINS in os.environ else "",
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
