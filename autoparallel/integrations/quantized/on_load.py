"""Give a transformers model on `meta` the quantised layers that `from_pretrained` would give it."""

from __future__ import annotations

from typing import Any

import torch


def quantize_on_load(model: Any, quantization_config: Any) -> Any:
    """Replace a `meta` model's linear layers by those of bitsandbytes, so that `weights=` quantises them as they load.

    The model is then like one from `from_pretrained` with this config, but has no values. Add its adapters next.

    Args:
        model: A transformers model that was built on `meta`.
        quantization_config: A `transformers.BitsAndBytesConfig`.

    Returns:
        The model that was given.

    Raises:
        TypeError: If the model or the config is of another class.
        ValueError: If the model is not on `meta`.

    Example:
        >>> with torch.device("meta"):
        ...     model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
        >>> model = get_peft_model(quantize_on_load(model, BitsAndBytesConfig(load_in_4bit=True)), lora)
        >>> autoparallel.parallelize(model, weights=name)
    """
    from transformers import BitsAndBytesConfig, PreTrainedModel
    from transformers.quantizers import AutoHfQuantizer

    if not (isinstance(model, PreTrainedModel) and isinstance(quantization_config, BitsAndBytesConfig)):
        given = f"a {type(model).__name__} and a {type(quantization_config).__name__}"
        raise TypeError(f"quantize_on_load takes a transformers model and a BitsAndBytesConfig, not {given}.")
    if not all(each.is_meta for each in model.parameters()):
        raise ValueError('quantize_on_load would drop the weights. Build the model under `with torch.device("meta")`.')
    quantizer = AutoHfQuantizer.from_config(quantization_config, pre_quantized=False)
    quantizer.validate_environment()
    default = torch.get_default_dtype()
    torch.set_default_dtype(model.dtype)  # that of the new layers
    try:
        quantizer.preprocess_model(model, device_map=None)
    finally:
        torch.set_default_dtype(default)
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
    return model
