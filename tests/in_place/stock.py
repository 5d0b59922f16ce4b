"""Small versions of stock models that cannot be captured whole. A function returns a builder and a batch maker."""

import functools

import torch
import torch.distributed as dist
from torch import nn

TEXT = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
IMAGE, START, END = 96, 97, 98
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}


def _number(low, high):
    return int(torch.randint(low, high + 1, ()))


def _words(low=3, high=9):
    return torch.randint(3, 90, (_number(low, high),)).tolist()


def _collated(rows):
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.masked_fill((ids == 0) | (ids > 90), -100),
    }


def text_batch(low=3, high=20, rows=None):
    return _collated([_words(low, high) for _ in range(rows or _number(1, 3))])


def _with_images(tokens):
    """Return rows with 0 to 2 images each, and how many those are in all. The second rank has none."""
    counts = [0 if dist.get_rank() == 1 else _number(0, 2) for _ in range(2)]
    return _collated([[word for _ in range(n) for word in (*_words(1, 2), *tokens())] + _words() for n in counts]), sum(
        counts
    )


def llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    return lambda: LlamaForCausalLM(LlamaConfig(**TEXT | changes)), text_batch


def llava(text=TEXT):
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    def build():
        towers = CLIPVisionConfig(**_TOWER), LlamaConfig(**text)
        return LlavaForConditionalGeneration(
            LlavaConfig(vision_config=towers[0], text_config=towers[1], image_token_index=IMAGE, image_seq_length=4)
        )

    def batch():
        rows, images = _with_images(lambda: [IMAGE] * 4)
        return rows | ({"pixel_values": torch.randn(images, 3, 8, 8)} if images else {})

    return build, batch


def gemma3():
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = TEXT | {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    ids = {"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END}

    def build():
        model = Gemma3ForConditionalGeneration(
            Gemma3Config(text_config=text, vision_config=_TOWER, mm_tokens_per_image=4, **ids)
        )
        nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
        return model

    def batch():
        rows, images = _with_images(lambda: [START, *[IMAGE] * 4, END])
        rows["token_type_ids"] = (rows["input_ids"] == IMAGE).long()
        return rows | ({"pixel_values": torch.randn(images, 3, 8, 8)} if images else {})

    return build, batch


def qwen2_5_vl():
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    text = TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    tower |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]}
    ids = {"image_token_id": IMAGE, "video_token_id": 95, "vision_start_token_id": START, "vision_end_token_id": END}

    def batch():
        grids = []

        def tokens():
            grids.append((1, 2 * _number(1, 3), 2 * _number(1, 2)))
            return [START, *[IMAGE] * (grids[-1][1] * grids[-1][2] // 4), END]

        rows, images = _with_images(tokens)
        rows["mm_token_type_ids"] = (rows["input_ids"] == IMAGE).int()
        pixels = torch.randn(sum(height * width for _, height, width in grids), 3 * 2 * 2 * 2)
        return rows | ({"pixel_values": pixels, "image_grid_thw": torch.tensor(grids)} if images else {})

    return lambda: Qwen2_5_VLForConditionalGeneration(
        Qwen2_5_VLConfig(text_config=text, vision_config=tower, **ids)
    ), batch


def wav2vec2():
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}
    sizes |= {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 4}
    sizes |= {"num_conv_pos_embedding_groups": 2, "vocab_size": 12, "mask_time_length": 2, "layerdrop": 0.3}
    no_dropout = dict.fromkeys(("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout"), 0.0)

    def batch():
        rows, length = _number(1, 3), _number(150, 250)
        mask = torch.arange(length) < torch.randint(120, length + 1, (rows, 1))
        labels = torch.randint(1, 12, (rows, 5)).masked_fill(torch.arange(5) >= torch.randint(2, 6, (rows, 1)), -100)
        return {"input_values": torch.randn(rows, length) * mask, "attention_mask": mask.long(), "labels": labels}

    return lambda: Wav2Vec2ForCTC(Wav2Vec2Config(**sizes, **no_dropout, ctc_loss_reduction="mean")), batch


def longformer():
    from transformers import LongformerConfig, LongformerForMaskedLM

    config = LongformerConfig(**TEXT, attention_window=4, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)

    def batch():
        rows = text_batch()
        return rows | {"global_attention_mask": (rows["input_ids"] % 7 == 3).long()}

    return functools.partial(LongformerForMaskedLM, config), batch


class GraphNetwork(nn.Module):
    """Messages along edges, and a mean over the nodes of each graph. No input has a batch dimension."""

    def __init__(self):
        super().__init__()
        self.messages = nn.ModuleList(nn.Sequential(nn.Linear(12, 6), nn.BatchNorm1d(6), nn.ReLU()) for _ in range(2))
        self.head = nn.Linear(6, 3)

    def forward(self, nodes, edges, graph_of):
        for message in self.messages:
            nodes = nodes.index_add(0, edges[1], message(torch.cat([nodes[edges[0]], nodes[edges[1]]], 1)))
        pooled = nodes.new_zeros(int(graph_of.max()) + 1, 6).index_add(0, graph_of, nodes)
        return self.head(pooled / graph_of.bincount().clamp(min=1)[:, None])


def graph_network():
    def batch():
        nodes = _number(5, 30)
        return torch.randn(nodes, 6), torch.randint(nodes, (2, 2 * nodes)), torch.randint(3, (nodes,)).sort().values

    return GraphNetwork, batch


class EarlyExit(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6)) for _ in range(4))
        self.exits = nn.ModuleList(nn.Linear(6, 3) for _ in range(4))

    def forward(self, x):
        for block, head in zip(self.blocks, self.exits, strict=True):
            x = x + block(x)
            if (logits := head(x)).softmax(-1)[0].max() > 0.55:
                break
        return logits


def early_exit():
    return EarlyExit, lambda: (torch.randn(_number(1, 4), 6),)


def unet():
    from diffusers import UNet2DConditionModel

    sizes = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 2}
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }

    def batch():
        rows = 1 + dist.get_rank()
        return torch.randn(rows, 4, 8, 8), torch.randint(1000, (rows,)), torch.randn(rows, 5, 12)

    return lambda: UNet2DConditionModel(sample_size=8, cross_attention_dim=12, **sizes, **blocks), batch


def flux_with_lora():
    from diffusers import FluxTransformer2DModel
    from peft import LoraConfig

    def build():
        sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
        sizes |= {"in_channels": 4, "joint_attention_dim": 12, "pooled_projection_dim": 10, "axes_dims_rope": (4, 4, 8)}
        model = FluxTransformer2DModel(**sizes).requires_grad_(False)
        model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False))
        return model

    def batch():
        rows, patches = 1 + dist.get_rank(), 6 + 2 * dist.get_rank()
        given = {"hidden_states": torch.randn(rows, patches, 4), "encoder_hidden_states": torch.randn(rows, 5, 12)}
        given |= {"pooled_projections": torch.randn(rows, 10), "timestep": torch.rand(rows)}
        return given | {"img_ids": torch.randint(4, (patches, 3)).float(), "txt_ids": torch.zeros(5, 3)}

    return build, batch
