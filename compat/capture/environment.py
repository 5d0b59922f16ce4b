"""Set torch's global state for a capture, and restore all of it afterwards."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator

import torch
import torch._dynamo
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode_temporarily

from compat.eager.autocast import cuda_autocast, without_autocast
from compat.kernels.backends import hearing_requests
from compat.patching import setting, without_collecting


@contextlib.contextmanager
def capture_environment(portable: bool, for_gpu: bool = False) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # Torch logs a traceback for an error that it then raises, and a hook would log what it sees of the trace.
        stack.callback(logging.disable, logging.root.manager.disable)
        if not os.environ.get("TORCH_LOGS"):
            logging.disable(logging.CRITICAL)
        stack.enter_context(without_collecting())
        for mode in _get_current_dispatch_mode_stack():  # such as a FLOP counter, which would count the traced ops
            if not hasattr(mode, "_mode_key"):
                stack.enter_context(_pop_mode_temporarily())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled(), check_nan=False))
        # Without this, backward rebuilds a mutated view with as_strided, which hides its dimensions.
        stack.enter_context(torch.autograd._force_original_view_tracking(True))
        # Libraries skip their checks of tensor values under is_compiling(). Releases set it in two private ways.
        stack.enter_context(setting(torch.compiler, "_is_compiling_flag", True))
        stack.enter_context(getattr(torch.compiler, "_compile_session_context", contextlib.nullcontext)())
        # Compiled parts of the model are traced as the Python that they were written in.
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # type: ignore[arg-type]
        stack.enter_context(setting(torch._dynamo.config, "error_on_nested_fx_trace", False))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        if portable:
            stack.enter_context(hearing_requests())
            stack.enter_context(without_autocast())
        if for_gpu:
            stack.enter_context(cuda_autocast())
        default_device = torch.get_default_device().type
        if default_device == "meta" or (portable and default_device != "cpu"):
            stack.enter_context(torch.device("cpu"))
        yield
