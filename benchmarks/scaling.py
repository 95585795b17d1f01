"""Scaling efficiency of pre-training: two ranks beside one, on the CPU with a core each, at the same global batch.

The speeds are the workload's own, so they cover all of a step and leave out the start. It needs two idle cores.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from course.assets.store import Store
from course.workloads.saved import SavedRun

ROUNDS, TARGET = 3, 0.9
STEPS = {"small": 60, "workshop": 4}


def pretrain(data: Path, size: str, ranks: int) -> dict[str, float]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    # The ranks divide the task's cores, so the one rank does not get the second core.
    env = os.environ | {"SLURM_CPUS_PER_TASK": str(ranks), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as out:
        workload = ["-m", "course.workloads.pretrain", f"--data={data}", f"--out={out}", "--characters=2"]
        workload += [f"--size={size}", f"--steps={STEPS[size]}"]
        subprocess.run([*torchrun, *workload], env=env, stdout=subprocess.DEVNULL, check=True)
        (folder,) = Path(out).iterdir()
        return dict(SavedRun(folder).record["metrics"])


def measure(data: Path, size: str) -> None:
    print(f"\n{size:<9}{'tokens/s':>9}{'held-out loss':>32}")
    print(f"{'1 rank':>9}{'2 ranks':>9}{'efficiency':>14}{'1 rank':>9}{'2 ranks':>9}")
    efficiencies = []
    for _ in range(ROUNDS):  # in turns, so that a slow spell of the machine falls on both
        runs = [pretrain(data, size, ranks) for ranks in (1, 2)]
        one, two = (run["tokens_per_second"] for run in runs)
        efficiencies.append(two / (2 * one))
        losses = "".join(f"{run['eval_loss_after']:>9.4f}" for run in runs)
        print(f"{one:>9}{two:>9}{efficiencies[-1]:>14.0%}{losses}", flush=True)
    print(f"median {statistics.median(efficiencies):.0%}; target {TARGET:.0%}")


def main() -> None:
    store = Store.at(None)
    store.fetch("small")
    for size in STEPS:
        measure(store.reviews, size)


if __name__ == "__main__":
    main()
