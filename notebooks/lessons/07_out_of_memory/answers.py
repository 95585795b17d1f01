import itertools
import re

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

from course.authoring.answers import choice_cases
from course.workloads.saved import SavedRun


def which_memory(solution, site):
    return choice_cases(solution, [("C", "gpu", "no traceback"), ("D", "gpu", "allocator"), ("B", "host", "AMD")])


def training_bytes(solution, site):
    def by_kind(model):
        trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
        return float(sum(p.nbytes for p in model.state_dict().values()) + 3 * trained)

    return [by_kind], [
        (lambda model: sum(p.numel() for p in model.parameters()), "number of parameters"),
        (lambda model: 3 * sum(p.nbytes for p in model.parameters()), "One copy is missing"),
        (lambda model: 16 * sum(p.numel() for p in model.parameters()), "no gradient and no optimizer state"),
        (lambda model: sum(p.numel() * (16 if p.requires_grad else 4) for p in model.parameters()), "four bytes"),
        (lambda model: sum(p.nbytes + 12 * p.numel() * p.requires_grad for p in model.parameters()), "same type"),
        (lambda model: (4_800, 4_800, 9_600), "Return one number"),
        (lambda model: sum(p.nbytes + 3 * p.grad.nbytes for p in model.parameters()), "no gradients yet"),
    ]


def accumulate(solution, site):
    def summed(model, inputs, targets, rows):
        total = 0
        for at in range(len(inputs)):
            loss = mse_loss(model(inputs[at : at + 1]), targets[at : at + 1], reduction="sum")
            loss.backward()
            total += loss
        for weight in model.parameters():
            weight.grad /= targets.numel()
        return total / targets.numel()

    def variant(share=lambda part, whole, count: part / whole, drop=False, late=False, clear=False, last=False):
        def answer(model, inputs, targets, rows):
            pieces = [
                p for p in zip(inputs.split(rows), targets.split(rows), strict=True) if len(p[0]) == rows or not drop
            ]
            losses = []
            for x, y in pieces:
                if clear:
                    model.zero_grad()
                losses.append(mse_loss(model(x), y) * share(len(x), len(inputs), len(pieces)))
                if not late:
                    losses[-1].backward()
            if late:
                sum(losses).backward()
            return losses[-1] if last else sum(losses)

        return answer

    def retained(model, inputs, targets, rows):
        total = 0
        for x, y in zip(inputs.split(rows), targets.split(rows), strict=True):
            loss = mse_loss(model(x), y) * len(x) / len(inputs)
            loss.backward(retain_graph=True)
            total = total + loss
        return total

    def loss_afterwards(model, inputs, targets, rows):
        solution(model.forward, inputs, targets, rows)
        with torch.no_grad():
            return mse_loss(torch.cat([model(x) for x in inputs.split(rows)]), targets)

    def stepping(model, inputs, targets, rows):
        loss = solution(model, inputs, targets, rows)
        torch.optim.SGD(model.parameters()).step()
        return loss

    def chunks(model, inputs, targets, rows):
        return solution(model, inputs, targets, len(inputs.chunk(rows)[0]))

    return [summed, loss_afterwards, variant()], [
        (retained, "retain_graph"),
        (stepping, "weights changed"),
        (chunks, "size of a piece"),
        (variant(share=lambda *_: 1), "2 times the whole batch's"),
        (variant(share=lambda part, whole, count: 1 / count), "last piece has 2 rows"),
        (variant(drop=True), "8 of the 10 rows"),
        (variant(late=True), "no backward pass between"),
        (variant(clear=True), "clear the gradients"),
        (variant(last=True), "gradients are right"),
        (lambda model, inputs, targets, rows: solution(model, inputs, targets, 99), "8 rows at once"),
    ]


def mixed_step(solution, site):
    def variant(dtype=torch.float16, scale=True, own_step=False, update=True, clear=True, half=False, on=None):
        def answer(model, optimizer, scaler, inputs, targets):
            if half:
                model.half()
            with torch.amp.autocast(on or next(model.parameters()).device.type, dtype=dtype):
                loss = (model(inputs).float() - targets).square().mean()
            (scaler.scale(loss) if scale else loss).backward()
            if own_step:
                optimizer.step()
            else:
                scaler.unscale_(optimizer)
                scaler.step(optimizer)
                if update:
                    scaler.update()
            if clear:
                optimizer.zero_grad()
            return loss

        return answer

    return [variant()], [
        (torch.autocast("cpu", torch.float16)(variant()), "inside the autocast block"),
        (variant(on="cpu"), "does not come from the inputs"),
        (variant(dtype=torch.bfloat16), "ran in torch.bfloat16"),
        (variant(scale=False, own_step=True), "rounded to zero"),
        (variant(scale=False), "must scale the loss"),
        (variant(own_step=True), "Let the scaler take the step"),
        (variant(update=False), "scale was not lowered"),
        (variant(clear=False), "still there"),
        (variant(half=True, scale=False, own_step=True), "stay in fp32"),
    ]


def run_blocks(solution, site):
    def each(call):
        def answer(blocks, x):
            for block in blocks:
                x = call(block, x)
            return x

        return answer

    def late_binding(blocks, x):
        for block in blocks:
            x = checkpoint(lambda x: x + block(x), x, use_reentrant=False)  # noqa: B023
        return x

    def in_pairs(blocks, x):
        for at in range(0, len(blocks), 2):
            x = checkpoint(plain, blocks[at : at + 2], x, use_reentrant=False)
        return x

    plain = each(lambda block, x: x + block(x))
    right = [
        each(lambda block, x: checkpoint(lambda x: x + block(x), x, use_reentrant=False)),
        each(lambda block, x: x + checkpoint(block, x.requires_grad_(), use_reentrant=True)),
        lambda blocks, x: plain(blocks[-1:], solution(blocks[:-1], x)),
    ]
    return right, [
        (plain, "activations of 5 blocks"),
        (in_pairs, "activations of 2 blocks"),
        (each(lambda block, x: x.add_(checkpoint(block, x, use_reentrant=False))), "changed in place"),
        (each(lambda block, x: x + checkpoint(block(x), use_reentrant=False)), "two arguments"),
        (lambda blocks, x: checkpoint(plain, blocks, x, use_reentrant=False), "checkpoint of its own"),
        (each(lambda block, x: checkpoint(block, x, use_reentrant=False)), "added to its input"),
        (each(lambda block, x: x + checkpoint(block, x, use_reentrant=True)), "use_reentrant=True"),
        (late_binding, "only the last block"),
    ]


def adapter(down=torch.randn, up=torch.zeros, freeze=True, wrap=nn.Parameter, between=torch.clone, after=torch.clone):
    class Adapter(nn.Module):
        def __init__(self, layer, rank):
            super().__init__()
            self.base = layer
            for weight in layer.parameters():
                weight.requires_grad = not freeze
            self.a, self.b = wrap(0.1 * down(layer.in_features, rank)), wrap(up(rank, layer.out_features))

        def forward(self, x):
            return after(self.base(x)) + 2 * between(x @ self.a) @ self.b

    return Adapter


def LoRA(solution, site):
    return [adapter(), adapter(down=torch.zeros, up=torch.randn)], [
        (adapter(between=torch.relu), "not linear"),
        (adapter(between=torch.tanh), "not linear"),
        (adapter(after=torch.detach), "through the frozen layer"),
        (adapter(down=torch.ones), "random values"),
        (adapter(freeze=False), "Freeze it"),
        (adapter(up=torch.randn), "must start at 0"),
        (adapter(down=torch.zeros), "both start at zero"),
        (adapter(wrap=lambda tensor: tensor.requires_grad_()), "nn.Parameter"),
    ]


def train_in_budget(solution, site):
    def variant(
        blocks=4, rows=32, used=256, kind=torch.optim.AdamW, step_each=False, clear=True, rate=1e-3, biases=False
    ):
        def answer(model, inputs, targets):
            for name, weight in model.named_parameters():
                weight.requires_grad_(name.endswith("bias") if biases else not blocks)
            for block, at in itertools.product(model.blocks[:blocks], [2]):
                block[at] = adapter()(block[at], 2)
            optimizer = kind(model.parameters(), lr=rate)
            for _ in range(2):
                for x, y in zip(inputs[:used].split(rows), targets[:used].split(rows), strict=True):
                    if clear == "each piece":
                        optimizer.zero_grad()
                    (mse_loss(model(x), y) * rows / used).backward()
                    if step_each:
                        optimizer.step()
                optimizer.step()
                if clear:
                    optimizer.zero_grad()
            return model

        return answer

    def new_blocks(model, inputs, targets):
        model.blocks = nn.ModuleList(nn.Sequential(*block) for block in model.blocks)
        return variant()(model, inputs, targets)

    return [variant(), variant(blocks=0, biases=True), new_blocks], [
        (variant(clear=False), "first step's gradients"),
        (variant(clear="each piece"), "between pieces"),
        (variant(kind=torch.optim.Adam), "trained with Adam."),
        (variant(rate=1e-4), "learning rate was 0.0001"),
        (lambda *args: [solution(*args)], "return that same model"),
        (variant(blocks=0), "optimizer 4.0 MiB"),
        (variant(rows=256), "over the budget"),
        (variant(used=32), "32 of the 256 rows"),
        (variant(blocks=1), "block 1 did not learn"),
        (variant(blocks=0, kind=torch.optim.SGD), "asks for AdamW"),
        (variant(step_each=True), "not for each piece"),
    ]


def evidence(shown, root):
    assert "OutOfMemoryError: Simulated GPU out of memory" in shown["gpu-oom"]
    assert "exceeded memory limit" in shown["host-oom"].lower()
    assert 22 < float(re.search(r"Peak: ([\d.]+) MiB", shown["timeline"])[1]) < 27
    (folder,) = root.glob("runs/footprint-*")
    peaks = {name: report["peak_bytes"] for name, report in SavedRun(folder).record["reports"].items()}
    assert [name for name, peak in peaks.items() if peak < 1 << 30] == ["LoRA and accumulation"]
    assert max(peaks, key=peaks.get) == "no fix"
    (whole, loss), (quantized, quantized_loss), (pruned, pruned_loss) = (
        map(float, found) for found in re.findall(r"blocks +(\d+) MiB +loss ([\d.]+)", shown["shrink"])
    )
    assert (pruned, round(whole / quantized)) == (whole, 4)
    assert abs(quantized_loss - loss) < 0.05 < pruned_loss - loss
    assert peaks["mixed precision"] > 0.8 * peaks["no fix"]
    plain, mixed = (float(re.search(r"activations +([\d.]+) MiB", shown[id])[1]) for id in ("timeline", "try-mixed"))
    assert 0.4 < mixed / plain < 0.65
    assert "gradient_accumulation_steps" in shown["predict"]
    assert "smallest GPU here that fits" in shown["explore"]
