"""A tiny version of every language model in transformers, made by shrinking its default config."""

import itertools
import re

import torch

VOCABULARY, FIRST_WORD, POSITIONS = 128, 32, 64  # the ids below FIRST_WORD are for special tokens
TASKS = {"causal": "CausalLM", "masked": "MaskedLM", "seq2seq": "Seq2SeqLM"}
_MAPPINGS = {"causal": "CAUSAL_LM", "masked": "MASKED_LM", "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM"}
_MOST_PARAMETERS = 20_000_000
_DEPTH = r"(num_|n_)?(\w+_)?(layers?|blocks)|depth"

# The first pattern that matches the name of an integer gives its greatest value.
_LIMITS = {
    r".*(seed|_base|theta|scalar|scale|sampling_rate|patch_size|tokenizer_chunk_size)": 1 << 62,
    r".*vocab.*": VOCABULARY,
    r".*(position_embeddings|positions|seq_len|n_ctx|max_length|context_length)": POSITIONS,
    r".*(window|window_size|window_len|chunk_size|chunk_length|block_size|radius|local_attention)": 8,
    r".*(per_tok|per_token|top_?k|moe_k|_groups?)": 2,
    r".*(experts|expert_num)": 4,
    r".*(mamba|ssm).*_(d_head|head_?dim)|(qk|attention)_head_dim": 16,
    r".*heads?": 4,
    r".*(head_dim|head_size|dim_head|d_head|d_kv|kv_channels|rotary_dim|_rank|lowrank|state_size|d_state)": 8,
    r".*(intermediate|ffn|feed_forward|d_ff|dff|d_inner|mlp_dim|dim_ff|attention_hidden_size).*": 64,
    r".*": 32,
}
_ALWAYS = {"use_cache": False, "vocab_size": VOCABULARY, "mamba_d_ssm": 32}
# Some models need these, though their default configs have None for them.
_IF_NONE = {"vocab_size": VOCABULARY, "head_dim": 8, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_IF_NONE |= {"n_routed_experts": 4, "n_shared_experts": 1, "pad_token_id": 0, "decoder_start_token_id": 0}
_IF_NONE |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}
_IF_NONE |= {"indexer_compress_ratio": 4}
# Settings that must agree with others in a way that their names do not tell.
_SETTINGS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "cpmant": {"init_std": 0.02},  # with its default of 1, one rounding in the weights changes the third step by 5%
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", "mlp", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 16},
    "neomme": {"head_dim": 16},
    "xlnet": {"d_head": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
    "zamba2": {"kv_channels": 16, "hybrid_layer_ids": [1]},
}


def architectures():
    """Return their names, such as `causal/llama`."""
    from transformers.models.auto import modeling_auto

    mappings = {task: getattr(modeling_auto, f"MODEL_FOR_{name}_MAPPING_NAMES") for task, name in _MAPPINGS.items()}
    return [f"{task}/{model_type}" for task, mapping in mappings.items() for model_type in mapping]


def build(name):
    """Return the model in training mode, with the same weights in every process and nothing random in its forward."""
    import transformers

    task, model_type = name.split("/")
    default = transformers.AutoConfig.for_model(model_type)
    needed = {"decoder_start_token_id": None} if default.is_encoder_decoder else {}
    settings = _shrunk(needed | default.to_dict(), {}) | _SETTINGS.get(model_type, {})
    if task == "causal" and "is_decoder" in settings:
        settings["is_decoder"] = True
    make = getattr(transformers, f"AutoModelFor{TASKS[task]}").from_config
    with torch.device("meta"):
        count = make(type(default)(**settings)).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"It still has {count:,} parameters.")
    torch.manual_seed(0)
    model = make(type(default)(**settings)).float().train()
    with torch.no_grad():  # weights that start at zero would hide what comes before them
        for _, parameter in sorted(model.named_parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def _shrunk(config, special_ids):
    """Return a config's dict at a small size. `special_ids` collects the new ids of the special tokens."""
    small = {key: _shrunk_value(key, value, special_ids) for key, value in config.items()}
    for key, depth in config.items():
        if re.fullmatch(_DEPTH, key) and type(depth) is int and depth > 2:
            small |= _fewer_layers(small, key, depth)
    for key, heads in config.items():
        if "key_value_heads" in key and type(heads) is int and heads < config.get("num_attention_heads", 0):
            small[key] = min(heads, 2)
    return small


def _shrunk_value(key, value, special_ids):
    if value is None:
        return _IF_NONE.get(key)
    if key == "per_layer_config":
        return {int(at): _shrunk(each, special_ids) for at, each in value.items()}
    if isinstance(value, dict):
        return _shrunk(value, special_ids) if "model_type" in value else value
    if isinstance(value, list | tuple):
        return type(value)(_shrunk_value(key, item, special_ids) for item in value)
    if re.search(r"drop|jitter|noise", key) and type(value) is float:
        return 0.0
    if key in _ALWAYS:
        return _ALWAYS[key]
    if re.search(r"token_(id|index)$", key) and type(value) is int and value > 3:
        return special_ids.setdefault(value, 4 + len(special_ids))
    if type(value) is not int or re.fullmatch(_DEPTH, key):
        return value
    return min(value, next(limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key)))


def _fewer_layers(config, key, depth):
    """Keep the first layer of each kind, and at least two layers."""
    per_layer = {name: each for name, each in config.items() if isinstance(each, list | tuple) and len(each) == depth}
    kinds = [repr([each[at] for each in per_layer.values()]) for at in range(depth)]
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)][:4]
    kept = sorted(itertools.islice(dict.fromkeys([*firsts, 0, 1]), max(2, len(firsts))))
    fewer = {key: len(kept)} | {name: [each[at] for at in kept] for name, each in per_layer.items()}
    if overrides := config.get("per_layer_config"):
        fewer["per_layer_config"] = {new: overrides[at] for new, at in enumerate(kept) if at in overrides}
    return fewer
