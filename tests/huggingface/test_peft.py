"""LoRA on a parallel module, from training to merging."""

import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from autoparallel import ForwardInputs, full_state_dict, plan
from tests.huggingface.jobs import build, collate, rows
from tests.module.telling import gradients
from tests.parity import assert_same
from tests.runtime.tools import parallel

BATCH = collate(rows(4))


def own_rows(mesh):
    return {name: x.chunk(2)[mesh.get_local_rank()] for name, x in BATCH.items()}


def _trained_and_merged(mesh, folder):
    model = build(lora=True)
    module = parallel(model, ForwardInputs((), BATCH), mesh)
    for each, batch in ((model, BATCH), (module, own_rows(mesh))):
        optimizer = torch.optim.SGD(each.parameters(), 5.0)
        for _ in range(2):
            optimizer.zero_grad()
            each(**batch).loss.backward()
            optimizer.step()
    assert_same(gradients(module), gradients(model))
    with torch.no_grad(), module.disable_adapter(), model.disable_adapter():
        torch.testing.assert_close(module(**own_rows(mesh)).loss, model(**BATCH).loss)
    module.save_pretrained(folder / "ours")
    model.save_pretrained(stock := folder / f"stock{mesh.get_rank()}")
    torch.testing.assert_close(*(load_file(each / "adapter_model.safetensors") for each in (folder / "ours", stock)))

    for name, options in (("merge_adapter", {"safe_merge": True}), ("unmerge_adapter", {})):
        getattr(module, name)(**options), getattr(model, name)(**options)
        assert_same(full_state_dict(module, every_rank=True), model.state_dict())
    merged, expected = module.merge_and_unload(safe_merge=True), model.merge_and_unload(safe_merge=True)
    assert isinstance(merged, type(expected)) and isinstance(merged.lm_head.weight, DTensor)
    torch.testing.assert_close(merged(**own_rows(mesh)).loss, expected(**BATCH).loss)
    prompt, options = BATCH["input_ids"][:1, : 1 + mesh.get_rank()], {"max_new_tokens": 3 - mesh.get_rank()}
    assert torch.equal(merged.generate(prompt, **options), expected.generate(prompt, **options))
    merged.save_pretrained(folder / "merged")
    assert_same(type(expected).from_pretrained(folder / "merged").state_dict(), expected.state_dict())


def test_an_adapter_trains_turns_off_saves_and_merges(ranks, tmp_path):
    ranks.run(_trained_and_merged, (2,), tmp_path)


def _one_layer(mesh):
    from peft import LoHaConfig, get_peft_model
    from peft.tuners.loha import LoHaLayer

    # Unlike LoRA's, this layer's safe merge assigns to `weight.data`.
    config = LoHaConfig(r=2, target_modules=["v_proj"], init_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(build(), config).eval()  # in training it branches on a random number
    module = parallel(model, ForwardInputs((), BATCH), mesh)
    layers = [next(layer for layer in each.modules() if isinstance(layer, LoHaLayer)) for each in (module, model)]
    for name, options in (("merge", {"safe_merge": True}), ("unmerge", {}), ("merge", {})):
        for layer in layers:
            getattr(layer, name)(**options)
        assert_same(full_state_dict(module, every_rank=True), model.state_dict())
        torch.testing.assert_close(module(**own_rows(mesh)).loss, model(**BATCH).loss)


def test_one_layer_merges_by_its_own_method(ranks):
    ranks.run(_one_layer, (2,))


def frozen_in_bf16():
    model = build(lora=True)
    for parameter in model.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    return model


def _half(mesh):
    model = frozen_in_bf16()
    module = parallel(model, ForwardInputs((), BATCH), mesh)
    module(**own_rows(mesh)).loss.backward()
    model(**BATCH).loss.backward()
    assert [p.dtype for p in module.parameters()] == [p.dtype for p in model.parameters()]
    assert_same(gradients(module), gradients(model), 5e-2)


def test_frozen_weights_stay_in_bf16_with_no_gradient_and_no_optimizer_state(ranks):
    ranks.run(_half, (2,))
    model = frozen_in_bf16()
    held = plan(model, ForwardInputs((), BATCH), (1,), "cpu").details["peak_nbytes"]
    trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    assert held["optimizer"] == 2 * trained and held["gradients"] <= trained
