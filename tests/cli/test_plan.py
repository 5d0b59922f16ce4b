import json
import os
import stat
from pathlib import Path

import pytest
import torch

from autoparallel import Plan
from autoparallel.cli.options import parse_mesh, parse_pins
from tests.cli import targets
from tests.cli.conftest import TINY_GPT2

MLP = "plan tests.cli.targets:mlp"


def test_prints_the_summary_and_writes_both_files(cli):
    code, out, err = cli(f"{MLP} --mesh 2x2 --out plan.json --html report.html")
    assert code == 0
    assert out == f"{Plan.load('plan.json')}\n"
    assert "Planning" in err
    assert cli("show plan.json --html again.html").out == out
    assert Path("again.html").read_bytes() == Path("report.html").read_bytes()


def test_json_is_all_that_is_printed_even_if_the_model_prints(cli):
    _, out, err = cli("plan tests.cli.targets:chatty --mesh 4 --json")
    assert {"step_time", "optimizer_time", "peak_memory", "gap"} <= json.loads(out).keys()
    assert "building" in err


def test_flags_reach_the_planner(cli):
    flags = "--cluster a100 --dtype fp16 --optimizer none --recompute full --time-limit 30 --pin 0.weight=R,S1 --json"
    plan = json.loads(cli(f"{MLP} --mesh 2,2 {flags}", "--memory", "70 GB").out)
    assert (plan["cluster"], plan["memory_budget"]) == ("a100", 70 * 10**9)
    assert plan["parameters"]["0.weight"]["placements"] == ["R", "S1"]
    assert plan["inputs"]["args[0]"]["dtype"] == "float16"
    assert plan["details"]["peak_nbytes"]["optimizer"] == 0
    assert plan["details"]["settings"]["recompute"] == "full"


def test_gpus_searches_meshes_of_that_size(cli):
    assert json.loads(cli(f"{MLP} --gpus 4 --pin 0.weight=S0,S1 --json").out)["mesh_shape"] == [2, 2]


def test_several_sizes_are_compared_and_one_without_a_plan_is_shown(cli):
    def needed(gpus):
        return json.loads(cli(f"{job} --gpus {gpus} --json").out)["peak_memory"]

    Path("wide.py").write_text("import torch\ndef build(): return torch.nn.Linear(4096, 4096), torch.ones(8, 4096)\n")
    job = "plan wide:build --offload none"
    budget = f"--memory {needed(1) // 2}"
    code, out, _ = cli(f"{job} --gpus 8,1,4,8 {budget} --html sizes.html")
    rows = {line.split()[0]: line for line in out.splitlines() if line.startswith("  ")}
    assert (code, list(rows)) == (0, ["GPUs", "1", "4", "8"])
    assert "does not fit, needs" in rows["1"]
    assert "100%" in rows["4"]
    page = Path("sizes.html").read_text()
    assert (page.count("% scaling"), page.count(">no plan<")) == (2, 1)

    none, four, eight = json.loads(cli(f"{job} --gpus 1,4,8 {budget} --json").out)
    assert (none["gpus"], none["plan"], none["step_time"]) == (1, None, None)
    assert none["smallest_nbytes"] > needed(1) // 2
    assert eight["plan"] == json.loads(cli(f"{job} --gpus 8 {budget} --json").out)
    assert eight["throughput"] == pytest.approx(8 / (eight["step_time"] + eight["optimizer_time"]))
    assert eight["scaling"] == pytest.approx(eight["throughput"] / four["throughput"] / 2)

    code, out, _ = cli(f"{job} --gpus 1,2 --memory 1MiB --html none.html")
    assert (code, out.count("no plan"), Path("none.html").exists()) == (1, 2, False)


def test_a_function_is_found_in_the_current_folder(cli):
    Path("my_own_net.py").write_text("import torch\ndef build(): return torch.nn.Linear(3, 5), torch.ones(4, 3)\n")
    assert "Linear, 20 parameters" in cli("plan my_own_net:build --mesh 2").out
    assert "Linear, 20 parameters" in cli("plan my_own_net.py:build --mesh 2").out


def test_an_exported_program_is_planned_on_its_example_inputs(cli):
    torch.export.save(torch.export.export(*targets.mlp()), "model.pt2")
    assert json.loads(cli("plan model.pt2 --mesh 2 --json").out)["inputs"]["args[0]"]["shape"] == [8, 12]


def test_a_config_saved_on_windows_is_planned_in_bf16_with_fp32_weights(cli, gpt2):
    config = json.dumps(TINY_GPT2 | {"torch_dtype": "bfloat16"}, indent=1).replace("\n", "\r\n")
    Path(gpt2, "config.json").write_bytes(config.encode("utf-8-sig"))
    plan = json.loads(cli(f"plan {gpt2} --batch 4 --seq 16 --mesh 2 --json").out)
    assert {name: tensor["dtype"] for name, tensor in plan["outputs"].items()} == {
        "output.loss": "float32",
        "output.logits": "bfloat16",
    }
    assert {tensor["dtype"] for tensor in plan["parameters"].values()} == {"float32"}
    assert (plan["details"]["batch_size"], plan["details"]["batch_unit"]) == (64, "tokens")


def test_lora_freezes_the_model_in_bf16_and_quantize_packs_its_linear_layers(cli, gpt2):
    def stored(flags):
        code, out, err = cli(f"plan {gpt2} --batch 4 --seq 8 --mesh 2 --lora 2 --out plan.json {flags}")
        assert code == 0 and "30.7k parameters" in out, out + err
        found = Plan.load("plan.json").parameters.items()
        return {name.partition("h.0.mlp.c_proj.")[2]: (x.shape, x.dtype) for name, x in found if "0.mlp.c_proj" in name}

    usual = {"lora_A.default.weight": ((2, 128), "float32"), "lora_B.default.weight": ((32, 2), "float32")}
    usual["base_layer.bias"] = (32,), "bfloat16"
    assert stored("") == usual | {"base_layer.weight": ((128, 32), "bfloat16")}
    assert stored("--quantize nf4") == usual | {"base_layer.packed_bnb_nf4": ((32, 64 + 2 + 4 + 4), "uint8")}
    assert stored("--quantize int8") == usual | {"base_layer.packed_torchao_int8": ((32, 128 + 4), "uint8")}


@pytest.mark.sweep
def test_qlora_of_llama_3_70b_fits_on_two_rtx_4090s(cli):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    Path("config.json").write_text(json.dumps({"model_type": "llama", **sizes, **heads}))
    code, out, err = cli("plan . --batch 2 --seq 2048 --gpus 2 --cluster rtx4090 --lora 16 --quantize nf4")
    assert code == 0 and "70.8B parameters" in out and "Fits" in out, err


def test_quantize_needs_lora(refuses, gpt2):
    refuses(f"plan {gpt2} --batch 4 --seq 8 --mesh 2 --quantize nf4", "as in --lora 16")


def test_an_op_without_a_rule_is_named_in_one_warning_and_in_the_summary(cli):
    _, out, err = cli("plan tests.cli.targets:no_rule --mesh 2")
    assert "Replicated for lack of a sharding rule: cli_tests::centre_without_rule" in out
    assert sum("centre_without_rule" in line for line in err.splitlines()) == 1


def test_when_nothing_fits_it_names_the_budget_that_would_and_keeps_the_files(cli):
    for name in ("plan.json", "report.html"):
        Path(name).write_text("old")
    code, out, err = cli(f"{MLP} --mesh 2 --memory 1k --out plan.json --html report.html")
    assert (code, out) == (1, "")
    assert err.splitlines()[-1].startswith("Does not fit")
    assert "smallest budget" in err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"plan.json": "old", "report.html": "old"}


def test_a_replaced_file_keeps_its_permissions_and_a_pipe_is_not_replaced(cli):
    Path("report.html").touch(0o600)
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    cli(f"{MLP} --mesh 2 --out pipe --html report.html")
    assert json.loads(os.read(reader, 1 << 16))["mesh_shape"] == [2]
    os.close(reader)
    assert stat.S_IMODE(Path("report.html").stat().st_mode) == 0o600


@pytest.mark.parametrize("text", ["8,4", "8x4", "8X4", " 8, 4 ", "(8, 4)", "[8,4]", "8\N{MULTIPLICATION SIGN}4"])
def test_ways_to_write_a_mesh(text):
    assert parse_mesh(text) == (8, 4)


@pytest.mark.parametrize("text", ["w=S1,R", "w = s1, r", "w=Shard(1),Replicate()", "w=(Shard(dim=1), Replicate())"])
def test_ways_to_write_a_pin(text):
    assert parse_pins([text]) == {"w": ("S1", "R")}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *((f"--mesh {mesh}", "--mesh takes") for mesh in ("0", "8,0", "8,,8", "8x", "eight", "-8", "2.5", "9" * 5000)),
        ("--mesh 2,2,2,2,2", "limit of 4 axes"),
        ("--gpus 99999999999999999999", "past the limit"),
        ("--gpus 0", "--gpus"),
        ("--gpus 8,,16", "as in 64 or 8,16,64"),
        ("--gpus 8x8", "as in 64 or 8,16,64"),
        ("--gpus 2,99999999999999999999", "past the limit"),
        (f"--gpus {','.join(map(str, range(1, 40)))}", "past the limit"),
        ("--gpus 2,4 --out plan.json", "--out writes one plan"),
        ("", "either --mesh"),
        ("--mesh 2 --gpus 2", "either --mesh"),
        ("--mesh 2 --memory lots", "'lots' is not an amount"),
        ("--mesh 2 --cluster h1000", "h100"),
        ("--mesh 2 --cluster misspelt.toml", "memory_bandwith"),
        ("--mesh 2 --cluster absent.toml", "absent.toml"),
        ("--mesh 2 --pin 0.wieght=S0", "'0.wieght' matches no"),
        ("--mesh 2 --pin 0.weight", "--pin takes"),
        ("--mesh 2 --pin 0.weight=S0,S1", "2 placements"),
        ("--mesh 2 --pin 0.weight=S5", "2 dimensions"),
        ("--mesh 2 --optimizer lion", "'lion'"),
        ("--mesh 2 --recompute some", "'some'"),
        ("--mesh 2 --time-limit 0", "positive"),
        ("--mesh 2 --dtype int4", "int4"),
        ("--mesh 2 --batch 4", "--batch and --seq are for"),
        ("--mesh 2 --out nowhere/plan.json", "folder does not exist"),
        ("--mesh 2 --html .", "is a folder"),
        ("--mesh 2 --out a --html a", "also reads or writes"),
        ("--mesh 2 --cluster misspelt.toml --out misspelt.toml", "also reads or writes"),
        ("--mesh 2 --colour", "--colour"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_option_gets_one_line(refuses, arguments, cause):
    Path("misspelt.toml").write_text("memory_bandwith = 1e12\n")
    refuses(f"{MLP} {arguments}", cause)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("nothing", "Unknown target"),
        ("no_such_module:build", "No module named 'no_such_module'"),
        ("tests.cli.targets:absent", "no attribute 'absent'"),
        ("tests.cli.targets:raising", f"KeyError: 'width' (at {targets.__file__}:"),
        ("tests.cli.targets:only_a_model", "must return (model, args)"),
        ("absent.pt2", "absent.pt2: No such file"),
        ("cut.pt2", "truncated"),
        ("foreign.pt2", "cannot load foreign.pt2"),
        ("gpt2", "give --batch and --seq"),
        ("gpt2 --batch 4 --seq 33", "32 positions"),
        (". --batch 4 --seq 8", "config.json: No such file"),
        ("cut.json --batch 4 --seq 8", "Cannot read a Hugging Face config"),
        ("unknown.json --batch 4 --seq 8", "nonesuch"),
        ("vit.json --batch 4 --seq 8", "module:function"),
    ],
)
def test_a_bad_target_gets_one_line(refuses, gpt2, target, cause):
    torch.save({}, "foreign.pt2")
    Path("cut.pt2").write_bytes(Path("foreign.pt2").read_bytes()[:100])
    Path("cut.json").write_text('{"model_type": "gp')
    Path("unknown.json").write_text('{"model_type": "nonesuch"}')
    Path("vit.json").write_text('{"model_type": "vit"}')
    refuses(f"plan {target} --mesh 2", cause)


def test_a_traceback_can_be_asked_for(cli):
    with pytest.raises(ValueError, match="width"):
        cli("--traceback plan tests.cli.targets:raising --mesh 2")


def test_a_layout_of_roles_is_printed_beside_ours_and_is_the_one_written(cli):
    code, out, _ = cli(f"{MLP} --mesh 2,2 --roles fsdp,tensor --recompute full --out plan.json")
    mine = Plan.load("plan.json")
    assert code == 0 and mine.roles == ("fsdp", "tensor") and out.startswith(f"{mine}\n")
    assert all(words in out for words in ("times as fast", "The largest gain is", "A: yours", "B: ours"))
    assert json.loads(cli(f"{MLP} --mesh 2,2 --roles fsdp,tensor --compile --json").out)["roles"] == ["fsdp", "tensor"]
