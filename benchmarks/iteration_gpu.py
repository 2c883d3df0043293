"""A whole training iteration on a GPU, beside PyTorch's bare gradient.

    python benchmarks/iteration_gpu.py

An iteration sends the parameters, runs the kernel, receives and adds the sums, and takes the
solver's step. PyTorch only computes the loss and gradient, and leaves them on the GPU. The mean
includes the iterations that look at the curvature or rebuild the preconditioner. Exits 1 if a
median in the job's own process, which is the default for one GPU, misses the target.
"""

import sys
import tempfile
from functools import partial

import torch
from gradient_gpu import CASES, Data, median_milliseconds, torch_classes_first, torch_rows_first
from letters import CLASSES, FEATURES, SOLVERS, time_iterations

from gatewright.accel.cluster.compute import Compute
from gatewright.accel.cluster.connection import open_cluster
from gatewright.storage.tables.dataset import Dataset
from gatewright.storage.tables.options import DEFAULT_OPTIONS
from gatewright.storage.tables.readers.arrays import Arrays
from gatewright.storage.tables.writing.sharding import write_dataset

TARGET = 2
ITERATIONS = 60
# These compile the kernels, which the driver keeps for later runs.
WARM_UP = 5


def letters_on_card(rows: int) -> Data:
    """Drawn as those of `letters.py` are."""
    torch.manual_seed(0)
    values = torch.rand(rows, FEATURES, device="cuda").sub_(0.5)
    truth = 0.3 * torch.randn(CLASSES, FEATURES, device="cuda")
    labels = torch.multinomial((values @ truth.T).softmax(1), 1)[:, 0]
    return Data(values, labels, truth, torch.zeros(CLASSES, device="cuda"))


def ratios(route: str, compute: Compute, dataset: Dataset, peer: float) -> dict[str, float]:
    print(f"\n{route:<36}{'median':>8}{'mean':>7}{'speed':>8}")
    found = {}
    with open_cluster(compute) as cluster:
        time_iterations(cluster, dataset, "momentum", WARM_UP, keep=True)
        for solver in (*SOLVERS, "lbfgs"):
            timing = time_iterations(cluster, dataset, solver, ITERATIONS, keep=True)
            found[solver] = peer / timing.iteration
            times = f"{timing.iteration:8.2f}{timing.mean:7.2f}"
            print(f"  {solver:<34}{times}{found[solver]:7.2f}x", flush=True)
    return found


def main() -> None:
    torch.set_float32_matmul_precision("highest")
    data = letters_on_card(CASES["letters"].rows)
    forms = [partial(form, data) for form in (torch_rows_first, torch_classes_first)]
    peer = min(median_milliseconds(forms))
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}: {peer:.2f} ms")
    arrays = Arrays(data.values.cpu().numpy(), data.labels.cpu().numpy())
    with tempfile.TemporaryDirectory() as folder:
        dataset = write_dataset(arrays, f"{folder}/letters", DEFAULT_OPTIONS)
        own = ratios("In the job's own process, ms", Compute(device="gpu"), dataset, peer)
        is_met = min(own[solver] for solver in SOLVERS) >= TARGET
        print(f"  target, {TARGET}x for all but lbfgs: {'met' if is_met else 'MISSED'}")
        ratios("Through Dask, ms", Compute(device="gpu", workers=1), dataset, peer)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
