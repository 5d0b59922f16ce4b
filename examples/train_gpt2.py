"""Fine-tune the pretrained distilgpt2, unmodified, on the text of Python's language reference.

python examples/train_gpt2.py                              # starts four CPU ranks
torchrun --nproc-per-node 4 examples/train_gpt2.py         # GPUs, in bf16; --compile compiles
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate

from autoparallel import AutoParallel, ForwardInputs, autoparallel_backend

LOCAL_RANKS = 4


def batches(options: argparse.Namespace) -> torch.Tensor:
    """Token ids of shape (batches, batch, seq), shuffled alike on every rank."""
    text = "\n".join(" ".join(topic.split()) for topic in dict.fromkeys(topics.values()))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model)(text).input_ids)
    count = len(ids) // (options.batch * options.seq)
    if count < 2:
        raise SystemExit(f"The text has {len(ids)} tokens, too few for two batches of {options.batch} x {options.seq}.")
    rows = ids[: count * options.batch * options.seq].view(-1, options.seq)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].view(count, -1, options.seq)


def train(options: argparse.Namespace, device: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    world = dist.get_world_size()
    mesh = init_device_mesh(device, (world, 1) if world % 2 else (world // 2, 2), mesh_dim_names=("dp", "tp"))
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, use_cache=False).train()
    held_out, *training = batches(options)
    dtype = getattr(torch, options.dtype or ("bfloat16" if device == "cuda" else "float32"))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)

    def sample_inputs() -> ForwardInputs:
        return ForwardInputs(kwargs={"input_ids": held_out, "labels": held_out})

    with AutoParallel(model, sample_inputs, mesh, mp_policy=policy, cluster=options.cluster) as autop:
        autop.add_parameter_memory_constraint()
        autop.add_output_constraints([(Replicate(), Replicate()), None])
        model = autop.apply_placement(autop.optimize_placement(verbose=True))
    if options.compile:
        model.compile(backend=autoparallel_backend(), fullgraph=True)

    def loss_on(batch: torch.Tensor) -> torch.Tensor:
        """Each rank passes its rows of the batch, and gets the mean loss of the whole batch."""
        rows = -(-len(batch) // mesh.size(0))
        ids = batch[mesh.get_local_rank("dp") * rows :][:rows].to(device)
        return model(input_ids=ids, labels=ids).loss

    def report(what: str, loss: torch.Tensor) -> None:
        if dist.get_rank() == 0:
            print(f"{what:<16} loss {loss.item():.3f}", flush=True)

    def evaluate(what: str) -> None:
        model.eval()
        with torch.no_grad():
            report(what, loss_on(held_out))
        model.train()

    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    evaluate("held out, before")
    for step in range(options.steps):
        loss = loss_on(training[step % len(training)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        report(f"step {step + 1}", loss)
    evaluate("held out, after")
    dist.destroy_process_group()


def local_rank(rank: int, options: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // LOCAL_RANKS))
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=LOCAL_RANKS)
    train(options, "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8, help="sequences per step, over all ranks")
    parser.add_argument("--seq", type=int, default=64)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), help="of the computation (default: by the device)")
    parser.add_argument("--cluster", help="a preset or a file to plan for (default: detected)")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(local_rank, (options, f"{folder}/store"), LOCAL_RANKS)
    elif torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl")
        train(options, "cuda")
    else:
        dist.init_process_group("gloo")
        train(options, "cpu")


if __name__ == "__main__":
    main()
