"""A small network in plain PyTorch, the same as lesson 07's, and ways to watch what is done with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from course.curriculum.exercises import Wrong, short
from course.memory.sizes import written
from course.software.frameworks import require_torch


def torch_module() -> Any:
    require_torch()
    import torch

    return torch


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """The same random numbers in every check. The participant's own random state stays as it was."""
    torch = torch_module()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def problem(width: int, depth: int, rows: int) -> tuple[Any, Any, Any]:
    """A small network, with its inputs and targets."""
    torch = torch_module()
    from torch import nn

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.blocks = nn.ModuleList(
                nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(depth)
            )

        def forward(self, x: Any) -> Any:
            for block in self.blocks:
                x = x + block(x)
            return x

    with seeded():
        return Network(), torch.randn(rows, width), torch.randn(rows, width)


def loss(model: Any, inputs: Any, targets: Any) -> Any:
    return (model(inputs) - targets).square().mean()


def gradients(model: Any) -> Any:
    return torch_module().cat([weight.grad.flatten() for weight in model.parameters()])


def distance(found: Any, wanted: Any) -> float:
    return float((found.detach() - wanted).norm() / wanted.norm())


def close(found: Any, wanted: Any) -> bool:
    return getattr(found, "shape", None) == wanted.shape and distance(found, wanted) < 1e-4


def number(value: Any) -> float:
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        raise Wrong(f"Return the loss as one number. Your function returned {short(value)}.") from None


def size(count: int) -> str:
    """A number of bytes, as `course.memory` writes it."""
    return written(count)


def watch_passes(model: Any) -> list[int]:
    """A list that gets the rows of each forward pass, negative if it has no gradients, and 0 for each backward pass."""
    torch = torch_module()
    passes: list[int] = []

    def note(block: Any, args: Any) -> None:
        rows = len(args[0]) if args[0].ndim > 1 else 1
        passes.append(rows if torch.is_grad_enabled() else -rows)

    model.blocks[0].register_forward_pre_hook(note)  # `model.forward(x)` would skip a hook on the model
    next(model.parameters()).register_hook(lambda gradient: passes.append(0))
    return passes


def watch_activations(blocks: Any) -> list[int]:
    """A list that gets, whenever one of these blocks runs, how many of their inner activations are in memory."""
    from torch.multiprocessing.reductions import StorageWeakRef

    made: list[Any] = []
    counts: list[int] = []

    def note(layer: Any, args: Any, output: Any) -> None:
        made.append(StorageWeakRef(output.untyped_storage()))
        counts.append(sum(not storage.expired() for storage in made))

    for block in blocks:
        block[1].register_forward_hook(note)
    return counts


@contextmanager
def watch_device_questions() -> Iterator[list[str]]:
    """A list that grows whenever code asks a tensor for its device. It shows a constant "cpu" without a GPU."""
    from torch.overrides import TorchFunctionMode

    asked: list[str] = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(getattr(func, "__self__", None), "__name__", "")  # of the property that is being read
            if name in ("device", "is_cuda", "is_cpu"):
                asked.append(name)
            return func(*args, **(kwargs or {}))

    with Watcher():
        yield asked


@dataclass
class Step:
    """One step of an optimizer. The values are lists, because copies as tensors would count as memory of the step."""

    optimizer: Any
    rates: set[float]
    weights: dict[Any, Any]  # of each trained parameter, before the step
    gradients: dict[Any, Any]


@contextmanager
def watch_steps(then: Callable[[], None]) -> Iterator[list[Step]]:
    """A list that gets each step of any optimizer. Only the first two steps have values."""
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    steps: list[Step] = []

    def before(optimizer: Any, *arguments: object) -> None:
        groups = optimizer.param_groups
        trained = [weight for group in groups for weight in group["params"] if weight.requires_grad and len(steps) < 2]
        rates = {float(group["lr"]) for group in groups}
        steps.append(Step(optimizer, rates, {weight: weight.tolist() for weight in trained}, {}))

    def after(optimizer: Any, *arguments: object) -> None:
        steps[-1].gradients = {weight: weight.grad.tolist() for weight in steps[-1].weights if weight.grad is not None}
        then()

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield steps


def compare_step(step: Step, model: Any, inputs: Any, targets: Any) -> tuple[float, float]:
    """The multiple of the batch's gradients that is nearest to the step's, and its relative distance from them.

    It gives the model, which must be in fp32, the weights that it had before the step.
    """
    torch = torch_module()
    for weight, values in step.weights.items():
        weight.data, weight.grad = torch.tensor(values), None
        weight.requires_grad_()
    loss(model.eval(), inputs, targets).backward()
    used = [weight for weight in step.gradients if weight.grad is not None]
    if not used:  # the adapters were merged into the layers after training, so there is nothing to compare
        return 1.0, 0.0
    found = torch.cat([torch.tensor(step.gradients[weight]).flatten() for weight in used])
    wanted = torch.cat([weight.grad.flatten() for weight in used])
    factor = float(found @ wanted / (wanted @ wanted))
    return factor, distance(factor * wanted, found)
