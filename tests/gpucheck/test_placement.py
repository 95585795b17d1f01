"""On a CPU every tensor is on the right device. So the models go on the `meta` device, which stands for a GPU."""

import inspect
import sys
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, BatchEncoding, PreTrainedModel

from course.gpucheck import inputs
from course.memory import Setup, steps
from course.workloads import finetune, generate, ranks
from tests.workloads import tiny

aten = torch.ops.aten


class LikeAGpu(TorchDispatchMode):
    """Refuses to mix devices, as CUDA does. A meta tensor has no values, so those that are read from one are ones."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            if func is aten._local_scalar_dense.default:
                return torch.ones((), dtype=args[0].dtype).item()
            if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
            if func is aten.nonzero.default:
                return torch.zeros(1, args[0].ndim, dtype=torch.long, device="meta")
            if func is aten._unique2.default:
                return args[0].flatten(), args[0].long(), args[0].flatten()
            crosses = func is aten.copy_.default or (func is aten.index.Tensor and args[0].is_meta)
            if not crosses and any(tensor.ndim and not tensor.is_meta for tensor in tensors):
                raise RuntimeError(f"{func} was given tensors on two devices")
        return func(*args, **kwargs)


@pytest.fixture(autouse=True)
def meta_is_the_gpu(monkeypatch):

    def on_meta(self, real=ranks.Ranks.__init__):
        real(self)
        self.device = torch.device("meta")

    monkeypatch.setattr(ranks.Ranks, "__init__", on_meta)
    # The meta device has no autocast, no fused optimizer and none of transformers' kernels.
    monkeypatch.setattr(PreTrainedModel, "train", torch.nn.Module.train)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    adamw = torch.optim.AdamW
    monkeypatch.setattr(torch.optim, "AdamW", lambda *args, fused=None, **kwargs: adamw(*args, **kwargs))


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_config(inputs.config("gpt2", gpu=False)).to("meta")


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = inputs.trained_tokenizer(inputs.made_up_texts(5, 20), 300)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    return tokenizer


def trained_on(case, monkeypatch):
    """Two steps and the evaluations. Meta weights cannot be saved."""
    devices = set()
    monkeypatch.setattr(
        ranks.Learner,
        "finish",
        lambda self, *_, **__: devices.update(x.device.type for x in self.trained) or sys.exit(),
    )
    words = tiny.command(case)
    with LikeAGpu(), pytest.raises(SystemExit):
        tiny.main(*words, "--steps=2")
    return devices


@pytest.mark.parametrize("case", ["loop", "finetune", "pretrain", "texts", "images", "vision", "elmo"])
def test_a_workload_keeps_its_model_and_its_batches_on_the_gpu(case, monkeypatch):
    assert trained_on(case, monkeypatch) == {"meta"}


@pytest.mark.parametrize("setup", [Setup(2, 8, accumulation=2), Setup(2, 8, checkpointing=True, lora=2)], ids=str)
def test_the_step_that_memory_measures(model, setup):
    model, optimizer = steps.prepare(model, setup, gpu=False)
    with LikeAGpu():
        steps.step(model, optimizer, setup)
    assert {state["exp_avg"].device.type for state in optimizer.state.values()} == {"meta"}


def test_writing_samples(model, tokenizer):
    with LikeAGpu():
        assert len(finetune.write_samples(model, tokenizer, 0)) == len(finetune.PROMPTS)


@pytest.mark.parametrize("temperature", [0, 1])
def test_generating(model, tokenizer, temperature):
    continuations = inspect.unwrap(generate.continuations)  # in inference mode, LikeAGpu cannot see values being read
    with LikeAGpu():
        assert len(continuations(model, tokenizer, ["ba", "ba da"], 2, temperature, ["a", "b"])) == 2


def test_a_batch_that_is_left_on_the_cpu_is_caught(model, tokenizer, monkeypatch):
    monkeypatch.setattr(ranks.Learner, "_in_passes", lambda self, work, batch: [work(*batch)])
    with pytest.raises(RuntimeError, match="two devices"):
        trained_on("pretrain", monkeypatch)
    monkeypatch.setattr(BatchEncoding, "to", lambda self, device: self)
    with pytest.raises(RuntimeError, match="two devices"), LikeAGpu():
        finetune.write_samples(model, tokenizer, 0)
