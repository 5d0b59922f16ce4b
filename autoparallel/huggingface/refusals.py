"""The arguments of a Trainer that a parallel module cannot honour."""

from __future__ import annotations

from typing import Any

_OTHER_WAY = "the plan decides how the model is split"
_REASONS = {
    "deepspeed": _OTHER_WAY,
    "fsdp": _OTHER_WAY,
    "parallelism_config": _OTHER_WAY,
    "fp16": "its loss scaling does not see every shard; use bf16",
    "fp16_full_eval": "the weights keep their dtype",
    "bf16_full_eval": "the weights keep their dtype; use bf16",
    "auto_find_batch_size": "the plan is made for one batch size, and says if it does not fit",
    "use_liger_kernel": "its kernels cannot be captured",
    "neftune_noise_alpha": "its hook would stay on the parallel module",
    "eval_use_gather_object": "only tensors are gathered",
    "save_on_each_node": "the first rank writes, into a folder that all share",
    "enable_jit_checkpoint": "every rank must save at the same step",
    "debug": "its hooks need a model in one process",
}


def require_honoured(args: Any, model_init: Any) -> None:
    found = {name: reason for name, reason in _REASONS.items() if getattr(args, name, None)}
    if not args.average_tokens_across_devices:
        found["average_tokens_across_devices=False"] = "the loss is that of the whole batch"
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        found['train_sampling_strategy="batch_rebalance"'] = "the ranks split each batch evenly"
    if args.accelerator_config.split_batches:
        found["split_batches"] = "batch sizes are per device"
    if model_init is not None:
        found["model_init"] = "give it a model"
    if found:
        causes = "; ".join(f"{name} ({reason})" for name, reason in found.items())
        raise ValueError(f"autoparallel's Trainer cannot honour {causes}.")
