"""Lesson 07: out of memory. torch is imported inside the judges, so that listing the lessons stays quick."""

import copy
import itertools
import math
from typing import Any

from course import memory
from course.authoring import Site, Untouched, Wrong, call, choices, exercise, networks, short

BUDGET = 4 << 20


@exercise(
    "Who wrote each message: PyTorch, from inside the program, or Slurm or the shell, from outside it?",
    "PyTorch has an allocator for each device, and its message says which one failed.",
)
def which_memory(answer: Any, site: Site) -> None:
    right = {
        "A": ("host", "slurmstepd wrote that after Linux killed the job. Slurm and Linux do not limit a GPU's memory."),
        "B": ("gpu", "HIP is AMD's software for its GPUs, as CUDA is NVIDIA's."),
        "C": ("host", "There is no traceback, so Python was killed from outside. A full GPU raises an exception."),
        "D": ("host", "PyTorch raised that error. Read the name of the allocator: which device is it for?"),
        "E": ("gpu", "cuBLAS multiplies matrices for CUDA, and could not get memory. On which device does it run?"),
    }
    choices(answer, ("gpu", "host"), right)


@exercise(
    "Loop over model.parameters(). A parameter p takes p.nbytes bytes.",
    "A trained parameter needs three more tensors of the same size. A frozen parameter needs none.",
)
def training_bytes(answer: Any, site: Site) -> None:
    torch = networks.torch_module()
    model = torch.nn.Sequential(torch.nn.Linear(9, 10), torch.nn.Linear(10, 100))
    advice = {AttributeError: "The model has not been trained, so it has no gradients yet. Use each parameter's size."}

    def total() -> Any:
        got = call(answer, model, shown="training_bytes(model)", advice=advice)
        if isinstance(got, tuple | list | dict | str):
            raise Wrong(f"You returned {short(got)}. Return one number: the sum of all the parts, in bytes.")
        return got

    if (got := total()) != 19_200:
        reasons: dict[float, str] = {
            1_200: "That is the number of parameters, not of bytes.",
            4_800: "That counts only one number for each parameter, or only one byte for each number.",
            9_600: "That leaves out the two averages that AdamW keeps.",
            14_400: "One copy is missing: there are the weight, its gradient, and two averages in AdamW.",
            24_000: "That is one copy too many: there are the weight, its gradient, and two averages in AdamW.",
        }
        why = reasons.get(got, "Add the bytes of all parameters.") if isinstance(got, int | float) else ""
        raise Wrong(f"For 1,200 trained parameters in fp32 you gave {short(got)}, but they take 19,200 bytes. {why}")
    model[1].requires_grad_(False)
    if (got := total()) != 6_000:
        raise Wrong(
            f"With 1,100 of those 1,200 parameters frozen you gave {short(got)}, but they take 6,000 bytes. "
            "A frozen weight is still in memory, but has no gradient and no optimizer state."
        )
    model[1].bfloat16()
    if (got := total()) != 3_800:
        raise Wrong(
            f"With 100 trained parameters in fp32 and 1,100 frozen ones in bf16 you gave {short(got)}, but they take "
            "3,800 bytes. Not every number takes four bytes, so use each parameter's own size."
        )
    model.requires_grad_(True)
    if (got := total()) != 10_400:
        raise Wrong(
            f"With 100 trained parameters in fp32 and 1,100 trained ones in bf16 you gave {short(got)}, but they take "
            "10,400 bytes. The gradient and the averages have the same type as their parameter."
        )


@exercise(
    "inputs.split(rows) gives the pieces, and so does targets.split(rows). Call backward() inside the loop.",
    "Each piece's loss is a mean over that piece. What fraction of the whole batch is the piece?",
    "Multiply each piece's loss by its number of rows, and divide it by the number of rows in the whole batch.",
    points=2,
)
def accumulate(answer: Any, site: Site) -> None:
    for count, rows in ((8, 4), (10, 4), (9, 2), (3, 5)):
        model, inputs, targets = networks.problem(width=8, depth=2, rows=count)
        whole = copy.deepcopy(model)
        (loss := networks.loss(whole, inputs, targets)).backward()
        passes, kept = networks.watch_passes(model), networks.watch_activations(model.blocks[:1])
        shown = f"accumulate(model, {count} inputs, {count} targets, rows={rows})"
        got = call(answer, model, inputs, targets, rows, shown=shown)
        if (most := max(map(abs, passes), default=0)) > rows:
            raise Wrong(f"With rows={rows}, the model was given {most} rows at once. `rows` is the size of a piece.")
        passes = [size for size in passes if size >= 0]
        sizes = [size for size in passes if size]
        if sum(sizes) != count:
            raise Wrong(
                f"With rows={rows}, the forward passes that compute gradients had {sum(sizes)} of the {count} rows. "
                "Use every row exactly once, including those of a shorter last piece."
            )
        if not all(weight.grad is not None for weight in model.parameters()):
            raise Wrong("The weights have no gradients afterwards. Call backward(), and do not clear the gradients.")
        if any(first and second for first, second in itertools.pairwise(passes)):
            raise Wrong(
                "Two forward passes ran with no backward pass between them. Only backward() frees the activations, "
                "so this needs as much memory as the whole batch does."
            )
        if max(kept) > 1:
            raise Wrong(
                "The activations of an earlier piece were still in memory when the next piece ran. "
                "backward() does not free them if you give it retain_graph=True or create_graph=True."
            )
        if not all(now.equal(then) for now, then in zip(model.parameters(), whole.parameters(), strict=True)):
            raise Wrong("The weights changed. Compute only the gradients, and do not take an optimizer step.")
        _judge_accumulated(networks.gradients(model), networks.gradients(whole), count, rows, len(sizes))
        if not math.isclose(networks.number(got), loss.item(), rel_tol=1e-4):
            raise Wrong(
                f"The gradients are right, but you returned {short(got)}, and the loss of the whole batch is "
                f"{loss:.4f}. Add the losses of all pieces, each multiplied by its fraction of the rows."
            )


def _judge_accumulated(found: Any, wanted: Any, count: int, rows: int, pieces: int) -> None:
    if networks.close(found, wanted):
        return
    if networks.close(found, pieces * wanted):
        raise Wrong(
            f"With {pieces} pieces, the gradients are {pieces} times the whole batch's. backward() adds the gradients "
            "of the pieces, so scale each piece's loss before you call it."
        )
    if count % rows:
        raise Wrong(
            f"The gradients are right for 8 rows in pieces of 4, but not for {count} rows in pieces of {rows}. "
            f"The last piece has {count % rows} rows. Scale each loss by the number of rows that its piece really has."
        )
    raise Wrong(
        f"The gradients differ from the whole batch's by {networks.distance(found, wanted):.0%}. Multiply each piece's "
        "mse_loss by the piece's fraction of the rows, and do not clear the gradients between pieces."
    )


@exercise(
    "Keep the loop of Toy.forward, and change only how a block is called.",
    "Give checkpoint the block itself and then its input. It calls the block for you.",
    points=2,
)
def run_blocks(answer: Any, site: Site) -> None:
    model, inputs, targets = networks.problem(width=16, depth=5, rows=8)
    plain = copy.deepcopy(model)
    networks.loss(plain, inputs, targets).backward()
    kept = networks.watch_activations(model.blocks)
    advice = {TypeError: "Give checkpoint the block and its input as two arguments. Do not call the block yourself."}
    output = call(answer, model.blocks, given := inputs.clone(), shown="run_blocks(model.blocks, x)", advice=advice)
    if not given.equal(inputs):
        raise Wrong("x was changed in place, and the backward pass needs its old value. Write `x = x + ...`, not `+=`.")
    if not networks.close(output, plain(inputs).detach()):
        raise Wrong(
            "Your result differs from that of Toy.forward. It runs every block in order, "
            "and each block's output is added to its input."
        )
    if not output.requires_grad:
        raise Wrong(
            "The result has no gradient, so nothing could be trained. The cause is no_grad, detach, or "
            "use_reentrant=True. Give use_reentrant=False explicitly."
        )
    call((output - targets).square().mean().backward, shown="The backward pass", must_return=False)
    if any(w.grad is None for w in model.parameters()) or not networks.close(
        networks.gradients(model), networks.gradients(plain)
    ):
        raise Wrong(
            "The result is right, but the gradients are not. The backward pass calls the checkpointed function again "
            "after your loop has ended. A function that uses the loop's variable then sees only the last block. "
            "Also check that you use neither detach nor use_reentrant=True."
        )
    if max(kept) > 1:
        raise Wrong(
            f"The activations of {max(kept)} blocks were in memory at the same time. Give each whole block a "
            "checkpoint of its own. A checkpoint around several blocks computes all their activations again at once."
        )


@exercise(
    "nn.Linear(a, b, bias=False) holds a matrix. You need two: in_features to rank, and rank to out_features.",
    "Store the frozen layer on self too. A new nn.Linear already has random values.",
    "Set the weight of `up` to zero. In forward, add the adapter's result to the layer's result.",
    points=2,
)
def LoRA(answer: Any, site: Site) -> None:
    torch = networks.torch_module()
    advice = {
        RuntimeError: "To set a weight to zero, use nn.init.zeros_. Autograd refuses most other changes in place.",
        AttributeError: "nn.init.zeros_ takes a tensor, such as the .weight of a layer, and not the layer itself.",
    }
    with networks.seeded():
        layer, inputs, targets = torch.nn.Linear(12, 20), torch.randn(6, 12), torch.randn(6, 20)
        plain = copy.deepcopy(layer)
        adapted = call(answer, layer, 3, shown="LoRA(nn.Linear(12, 20), 3)", advice=advice)
    if not isinstance(adapted, torch.nn.Module):
        raise Wrong(f"LoRA(layer, 3) gave {short(adapted)}, and should give an nn.Module.")
    output = call(adapted.eval(), inputs, shown="Your forward()")
    if any(weight.requires_grad for weight in layer.parameters()):
        raise Wrong(
            "The layer's own weight or bias is still trained, so it still needs a gradient and optimizer state. "
            "Freeze it with the method requires_grad_. Assigning to `layer.requires_grad` has no effect."
        )
    trained = [weight for weight in adapted.parameters() if weight.requires_grad]
    if (count := sum(weight.numel() for weight in trained)) != 96:
        why = "Check the sizes of both matrices, and that neither is frozen."
        if any(weight.ndim == 1 for weight in trained):
            why = "The adapter has no biases, but nn.Linear has one by default."
        elif count == 0:
            why = "Store the matrices on self, as modules or nn.Parameter, and freeze only the layer."
        raise Wrong(f"{count} numbers are trained. For 12 inputs, 20 outputs and rank 3, it should be 36 + 60. {why}")
    if not networks.close(output, plain(inputs).detach()):
        raise Wrong(
            "Before any training, the output already differs from the layer's. "
            "Add the adapter's result to layer(x). That result must start at 0."
        )
    if not any(weight.any() for weight in trained):
        raise Wrong("If the two matrices both start at zero, their gradients are always zero, and they never learn.")
    if any(weight.any() and torch.linalg.matrix_rank(weight) < 3 for weight in trained):
        raise Wrong("One matrix starts with equal values, so its rows would all learn the same. Give it random values.")
    _judge_adapter(adapted, plain, trained, inputs, targets)


def _judge_adapter(adapted: Any, plain: Any, trained: list[Any], inputs: Any, targets: Any) -> None:
    torch = networks.torch_module()
    ours, theirs = inputs.clone().requires_grad_(), inputs.clone().requires_grad_()
    networks.loss(plain, ours, targets).backward()
    if (loss := networks.loss(adapted, theirs, targets)).requires_grad:
        loss.backward()
    if any(weight.grad is None for weight in trained):
        raise Wrong("The output does not depend on both new matrices. Use them in forward().")
    if not networks.close(theirs.grad, ours.grad):
        raise Wrong(
            "No gradient passes through the frozen layer to x, and the adapters of earlier layers need it. "
            "Do not use no_grad or detach in forward()."
        )
    with networks.seeded(), torch.no_grad():
        for weight in trained:
            weight.normal_()
        once, opposite = (adapted(x) - plain(x) for x in (inputs, -2 * inputs))
    if not networks.close(opposite, -2 * once):
        raise Wrong(
            "The adapter is not linear. Compute layer(x) plus up(down(x)), with no activation function such as ReLU. "
            "Only a linear adapter can be merged into the layer's weight after training."
        )


@exercise(
    "The weights take 2 MiB, so training all of them takes 8 MiB. Which fix reduces that? Which reduces activations?",
    "A block is a sequence, and block[0] and block[2] are its linear layers. Assigning to block[0] replaces one.",
    "Add the adapters first, and then create the optimizer. In each step: clear the gradients, accumulate, and step.",
    points=3,
)
def train_in_budget(answer: Any, site: Site) -> None:
    torch = networks.torch_module()
    model, inputs, targets = networks.problem(width=128, depth=4, rows=256)
    inputs[:, 0] = torch.arange(256) / 256  # a row's number, which even bf16 keeps exactly
    plain, seen = copy.deepcopy(model), [set[float]()]
    model.blocks[0].register_forward_pre_hook(lambda block, args: seen[-1].update(args[0][..., 0].view(-1).tolist()))
    with networks.seeded(), networks.watch_steps(lambda: seen.append(set())) as steps, memory.measure(model) as report:
        returned = call(answer, model, inputs, targets, shown="train_in_budget(model, inputs, targets)")
    if not steps:
        raise (Wrong if seen[0] else Untouched)("No optimizer took a step.")
    if returned is not model:
        raise Wrong("Train the model that you are given, in place, and return that same model.")
    _judge_optimizer(steps)
    # The hook sees nothing if the first block was replaced. The gradients, below, then show any rows left out.
    if 0 < (rows := min(map(len, seen[:2]))) < 256:
        raise Wrong(f"A step used {rows} of the 256 rows. A smaller batch changes the experiment, so use all the rows.")
    if report.peak_bytes > BUDGET:
        parts = ", ".join(f"{part} {networks.size(size)}" for part, size in report.parts.items())
        raise Wrong(
            f"The peak was {math.ceil((report.peak_bytes - BUDGET) / 1024):,} KiB over the budget of 4 MiB: {parts}. "
            "To reduce activations and temporaries, pass fewer rows at a time. To reduce gradients and optimizer "
            "state, train fewer weights."
        )
    with torch.no_grad():
        model.float().eval()
        pairs = enumerate(zip(model.blocks, plain.blocks, strict=True))
        if idle := [number for number, (now, then) in pairs if torch.equal(now(inputs[:4]), then(inputs[:4]))]:
            raise Wrong(
                f"It fits, but block {idle[0]} did not learn. Each block needs parameters that are trained. Create the "
                "optimizer after you add them, and take its step after backward() and before zero_grad()."
            )
        before, after = networks.loss(plain, inputs, targets), networks.loss(model, inputs, targets)
    (first, first_error), (second, second_error) = (networks.compare_step(s, model, inputs, targets) for s in steps)
    # AdamW's step does not depend on a constant factor in the gradients. The margins allow for dropout and 16 bits.
    if first_error < 0.4 and second > 1.5 * first > 0:
        raise Wrong("It fits, but the second step also used the first step's gradients. Clear them with zero_grad().")
    if not (first_error < 0.4 and second_error < 0.4):
        raise Wrong(
            "It fits, but a step did not use the gradients of mse_loss over all 256 rows. "
            "Call backward() for every piece in each step, and do not clear the gradients between pieces."
        )
    if not after < before:
        raise Wrong(f"It fits, but the loss went from {before:.4f} to {after:.4f}. Training should reduce it.")


def _judge_optimizer(steps: list[networks.Step]) -> None:
    adamw = networks.torch_module().optim.AdamW
    for step in steps:
        if not (isinstance(step.optimizer, adamw) or step.optimizer.defaults.get("decoupled_weight_decay")):
            raise Wrong(f"You trained with {type(step.optimizer).__name__}. The exercise asks for AdamW.")
        if other := step.rates - {0.001}:
            raise Wrong(f"The learning rate was {min(other):g}. Use AdamW's default, which is 0.001.")
    if len(steps) != 2:
        why = " Step once for the whole batch, not for each piece." if len(steps) > 2 else ""
        raise Wrong(f"The optimizer took {len(steps)} step(s), and should take two.{why}")
    if steps[0].optimizer is not steps[1].optimizer:
        raise Wrong("Each step had a new optimizer, which loses the optimizer state. Create it once, before the loop.")


@exercise(
    "Only the forward pass and the loss go inside the autocast block.",
    "You use the scaler three times: before backward(), instead of the optimizer's step, and after the step.",
    "Clear the gradients. Compute the loss under autocast. Scale it and call backward(). Then step and update.",
    points=2,
)
def mixed_step(answer: Any, site: Site) -> None:
    torch = networks.torch_module()
    advice = {AssertionError: "The scaler must scale the loss before it can step, and step before it can update."}

    def steps(error: float, scale: float, count: int) -> tuple[Any, Any, Any]:
        """The weight of a layer that starts at zero, its scaler, and the last result, when targets are `error`."""
        layer = torch.nn.Linear(4, 4, bias=False)
        torch.nn.init.zeros_(layer.weight)
        model = torch.nn.Sequential(layer)  # `model.forward(x)` would skip hooks on the model itself
        asked: list[str]
        forwards: list[tuple[Any, bool]] = []
        layer.register_forward_hook(lambda module, args, output: forwards.append((output.dtype, bool(asked))))
        inside: list[bool] = []
        layer.weight.register_hook(lambda gradient: inside.append(torch.is_autocast_enabled("cpu")))
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1e-3), torch.amp.GradScaler("cpu", init_scale=scale)
        batch = torch.ones(4, 4), torch.full((4, 4), error)
        with networks.watch_device_questions() as asked:
            for _ in range(count):
                result = call(answer, model, optimizer, scaler, *batch, shown="mixed_step(...)", advice=advice)
        if layer.weight.dtype != torch.float32:
            raise Wrong(f"The weights became {layer.weight.dtype}. They must stay in fp32, or small updates are lost.")
        if not forwards:
            raise Wrong("The model was never called. Compute the loss from model(inputs).")
        if others := [kind for kind, _ in forwards if kind != torch.float16]:
            raise Wrong(
                f"The forward pass ran in {others[0]}, and should run in torch.float16. "
                "Call the model inside the autocast block, and give autocast the inputs' device type and that dtype."
            )
        if not forwards[0][1]:
            raise Wrong(
                "The device type that you give to autocast does not come from the inputs. "
                "If they are on another device, autocast does nothing. Use inputs.device.type."
            )
        if any(inside):
            raise Wrong("backward() ran inside the autocast block, where its operations can get the wrong type.")
        return layer.weight[0, 0].item(), scaler, result

    moved, scaler, result = steps(1.0, 128.0, 1)
    if not math.isclose(moved, 5e-4, rel_tol=0.02):
        why = "Use mse_loss, call backward() once, and take one step."
        if moved == 0:
            why = "Call backward() and then take a step, and do not clear the gradients between them."
        elif moved > 0.01:
            why = "Let the scaler take the step, because it removes the scaling from the gradients."
        elif 0 < moved < 1e-5:
            why = "The scaler divided gradients that were not scaled. Call backward() on the scaled loss."
        raise Wrong(f"A weight changed by {moved:.3g}, but a step in fp32 changes it by 0.0005. {why}")
    if not math.isclose(networks.number(result), 1.0, rel_tol=0.02):
        raise Wrong(f"You returned {short(result)}, but the loss is 1.0. Return it as it was before scaling.")
    if not math.isclose(steps(1e-7, 65536.0, 1)[0], 5e-11, rel_tol=0.02):
        raise Wrong("A gradient of 0.00000001 was rounded to zero, so its weight did not change. Is the loss scaled?")
    moved, scaler, _ = steps(1000.0, 65536.0, 1)
    if moved != 0:
        raise Wrong(f"When the gradients overflowed, a weight became {moved}. scaler.step would skip that step.")
    if scaler.get_scale() >= 65536:
        raise Wrong(
            "When the gradients overflowed, the scale was not lowered, so they would overflow again. "
            "Use the scaler that you are given, and call its update()."
        )
    if not math.isclose(steps(1.0, 1.0, 2)[0], 1e-3, rel_tol=0.02):
        raise Wrong("One step is right, but the second is too large. The first step's gradients are still there.")
