"""Train on padded batches beside DDP, and count the work that was done."""

import contextlib
import copy

import torch
import torch.distributed as dist
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tests.in_place.tools import assert_alike, pair, sgd, snapshot
from tests.parity import TOLERANCE

VOCABULARY = 97
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def tiny(name, kind="AutoModelForCausalLM", attention=None, **changes):
    """Return a builder of a small stock model with no dropout."""

    def build():
        config = transformers.AutoConfig.for_model(name, **{"vocab_size": VOCABULARY, "pad_token_id": 0, **changes})
        for key, value in config.to_dict().items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        return getattr(transformers, kind).from_config(config, attn_implementation=attention).train()

    return build


def llama(**changes):
    return tiny("llama", **{**SIZES, "num_key_value_heads": 2, **changes})


def rows(lengths, left=False, prompt=0.5):
    """Return a batch as a collator pads it. The first part of each row has no labels."""
    lengths, positions = torch.tensor(lengths)[:, None], torch.arange(max(lengths))
    positions = positions - (lengths.max() - lengths) if left else positions.expand(len(lengths), -1)
    real = (positions >= 0) & (positions < lengths)
    ids = torch.randint(3, VOCABULARY, real.shape) * real
    labels = ids.masked_fill(~real | (positions < (lengths * prompt).long()), -100)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def random_rows(count=4, longest=30, **options):
    """The last rank's rows are the longest, so that some have to move."""
    top = longest if dist.get_rank() % 2 else longest // 2
    return rows(torch.randint(2, top, (count,)).tolist(), **options)


class Products(TorchDispatchMode):
    """Records the shapes of the matrix products' operands, except for the fake ones of a capture."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and type(args[-2]) is torch.Tensor:
            self.shapes.append((*args[-2].shape, args[-1].shape[1]))
        return func(*args, **(kwargs or {}))

    @property
    def flops(self):
        return sum(rows * depth * width for rows, depth, width in self.shapes)


def train_beside_ddp(
    mesh, build, batch, steps=4, loss=lambda output: output.loss, tolerance=TOLERANCE, backend=None, **options
):
    """Compare the loss, gradients and weights after each step. Return the model, and the last step's `Products`.

    Nothing but the loss is read, and each rank scales its own by another number.
    """
    model, reference = pair(mesh, build, **options)
    if backend:
        model.compile(backend=backend)
    optimizers = sgd(model), sgd(reference)
    for step in range(steps):
        torch.manual_seed(1000 * step + dist.get_rank())
        arguments, found, products = {name: x.to(mesh.device_type) for name, x in batch().items()}, [], []
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            with contextlib.nullcontext() if backend else Products() as seen:
                value = loss(each(**copy.deepcopy(arguments)))
                (value * (1 + dist.get_rank() / 2)).backward()
            optimizer.step()
            found.append({"loss": value.detach()} | snapshot(each))
            products.append(seen)
            optimizer.zero_grad()
        assert_alike(*found, tolerance, f"step {step}")
    return model, products
