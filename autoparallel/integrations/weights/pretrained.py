"""`save_pretrained` for a sharded model of any library. The first rank runs the library's method on a whole copy."""

from __future__ import annotations

import copy
import inspect
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoparallel.checkpoint.wholes import gather_tensors
from autoparallel.integrations.quantized.layers import unpack_layers, unpacked_state_dict
from autoparallel.integrations.weights.conversions import inherits
from autoparallel.integrations.weights.streaming import can_stream, stream
from autoparallel.runtime.ranks.job import Team
from autoparallel.runtime.state.entries import State
from autoparallel.runtime.state.rebinding import Rebinder
from autoparallel.runtime.state.values import tensors_within, with_tensors
from compat.distributed.alone import Alone
from compat.eager.modules import Table
from compat.patching import setting

_NAME = "save_pretrained"


def save_pretrained(state: State, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `method`, the model's own `save_pretrained`, on whole weights. The first rank gets its result."""
    with state.job.peers.propagate_errors():
        call = _Call(state, method, args, kwargs)
    with setting(state.job.peers, "recruit", None):
        return call.run()


def intercept_save_pretrained(state: State, includes_root: bool = False) -> None:
    """Route the submodules' `save_pretrained`, and one set on the model itself, through our `save_pretrained`."""
    for module in state.model.modules():
        patched = vars(module).pop(_NAME, None)
        patched = patched.patched if isinstance(patched, SavePretrained) else patched
        has_method = isinstance(getattr(type(module), _NAME, None), types.FunctionType)
        if patched or (has_method and (includes_root or module is not state.model)):
            vars(module)[_NAME] = SavePretrained(module, weakref.ref(state), state.job, patched)


class SavePretrained:
    """Stands in for one module's method. Its references are weak, so that no cycle keeps the shards alive."""

    def __init__(self, module: nn.Module, state: Callable[[], State | None], job: Team, patched: Any) -> None:
        self._module, self._state, self._job = weakref.ref(module), state, job
        self.patched = patched  # a method that was set on the instance

    @property
    def method(self) -> Callable[..., Any]:
        """The method that the module would have without this one."""
        module = self._module()
        return self.patched or types.MethodType(getattr(type(module), _NAME), module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.method)

    def __deepcopy__(self, memo: dict[int, Any]) -> SavePretrained:
        module = copy.deepcopy(self._module(), memo)
        assert module is not None
        return SavePretrained(module, self._state, self._job, Rebinder(memo)(self.patched))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, root = self._module(), self._state()
        if module is None:
            raise RuntimeError("The module was freed before its save_pretrained ran. Keep it in a variable.")
        if (recruit := self._job.peers.recruit) and kwargs.get("state_dict") is None:
            return recruit(module, _NAME, args, {name: x for name, x in kwargs.items() if name != "is_main_process"})
        state = root.of_part(module) if root else State(module, self._job)
        return save_pretrained(state, self.method, *args, **kwargs)


class _Absent(Tensor):
    """A `meta` tensor in the place of one that was not gathered. Saving it raises, which a plain one would not."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("save_pretrained writes a tensor that its state_dict lacks. Pass them all, or no state_dict.")

    __reduce_ex__ = data_ptr = cpu = to = _refuse


def _absent(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta").as_subclass(_Absent)


class _Call:
    """One call of a model's `save_pretrained`, on one rank."""

    def __init__(self, state: State, method: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._state, self._method, self._peers = state, method, state.job.peers
        self._bound = inspect.signature(method).bind(*args, **kwargs)
        self._keywords = next(
            (p.name for p in self._bound.signature.parameters.values() if p.kind == p.VAR_KEYWORD), ""
        )
        self._has_state_dict = "state_dict" in self._options
        self._bound.apply_defaults()
        self._result = None

    @property
    def _options(self) -> dict[str, Any]:
        return self._bound.arguments | self._bound.arguments.get(self._keywords, {})

    def _set(self, name: str, value: Any) -> None:
        arguments = self._bound.arguments
        (arguments if name in arguments else arguments[self._keywords])[name] = value

    def run(self) -> Any:
        """Save, and return the library's result on the first rank."""
        if not (self._has_state_dict and self._peers.from_first_alone(self._save_if_whole)):
            self._save_together()
        return self._result

    def _save_if_whole(self) -> bool:
        """Save the given state dict if its tensors are whole, and return whether they were.

        Whole weights need no other rank, so scripts often save them on the first one only.
        """
        given = self._options["state_dict"]
        if given is None or any(isinstance(each, DTensor) for each in tensors_within(given)):
            return False
        self._state.reread()
        self._save({id(entry.tensor): given[key] for key, entry in self._state.saved().items() if key in given})
        return True

    def _save_together(self) -> None:
        state, peers = self._state, self._peers
        state.refresh()
        with peers.together():
            state.require_values()
        is_main = peers.agree([bool(self._options.get("is_main_process", True))])[0]
        if "is_main_process" in self._options:
            self._set("is_main_process", bool(is_main))
        if is_main and peers.from_first(lambda: can_stream(state, self._method, self._options)):
            self._set("state_dict", {})
            return stream(state, self._options, lambda: self._save({}))
        spared = peers.from_first(self._keys_that_peft_omits)
        with peers.together():
            given, saved = self._options.get("state_dict") or {}, state.saved()
            kept = {key: given[key] for key in sorted(given) if key not in spared}  # in one order on all ranks
            rest = [value for key, value in state.model.state_dict().items() if key not in saved]
            own = [entry.tensor for key, entry in saved.items() if key not in spared]
            own += [entry.tensor for entry in state.entries if not (entry.is_parameter or entry.tensor.is_meta)]
            tensors = [*own, *tensors_within([rest, kept])]
        peers.require_same(dict.fromkeys(kept, "present"), "state dicts")
        wholes = gather_tensors(tensors, peers, peers.is_first)
        with peers.together():
            if peers.is_first:
                if given:
                    absent = {id(each): _absent(each) for each in tensors_within(given) if id(each) not in wholes}
                    self._set("state_dict", with_tensors(given, absent | wholes))
                self._save(wholes)

    def _keys_that_peft_omits(self) -> set[str]:
        """Return the keys of the frozen model, which need not be gathered. It is empty for any other library."""
        options = self._options
        if not inherits(self._method, "peft", "PeftModel") or options["path_initial_model_for_weight_conversion"]:
            return set()
        from peft import get_peft_model_state_dict

        model: Any = self._copy({})[0]
        tensors, embeddings = model.state_dict(keep_vars=True), options["save_embedding_layers"]
        try:
            saved = [get_peft_model_state_dict(model, tensors, name, False, embeddings) for name in model.peft_config]
        except Exception:  # some kinds of adapter compute what they save, which needs values
            return set()
        picked = {id(tensor) for each in saved for tensor in each.values()}
        is_derived = not picked <= set(map(id, tensors.values()))
        return set() if is_derived else {key for key, tensor in tensors.items() if id(tensor) not in picked}

    def _copy(self, wholes: Mapping[int, Tensor]) -> tuple[nn.Module, Callable[..., Any]]:
        """Return a copy of the model that has the whole tensors, given by the sharded ones' ids, and its method.

        Only the modules and their tables are copied. The rest is shared, since it may be large or lead to other models.
        """
        originals = list(self._state.model.modules())
        memo: dict[int, Any] = {**wholes, **{id(module): object.__new__(type(module)) for module in originals}}
        for entry in self._state.entries:
            whole = wholes[id(entry.tensor)] if id(entry.tensor) in wholes else _absent(entry.tensor)
            trains = entry.tensor.requires_grad and whole.is_floating_point()
            memo[id(entry.tensor)] = nn.Parameter(whole, trains) if entry.is_parameter else whole
        rebind = Rebinder(memo)
        for module in originals:
            attributes = vars(memo[id(module)])
            for name, value in nn.Module.__getstate__(module).items():
                if type(value) in (dict, OrderedDict) or isinstance(value, Table):
                    attributes[name] = type(copy.copy(value))((key, rebind(item)) for key, item in value.items())
                else:
                    attributes[name] = rebind(value.method if isinstance(value, SavePretrained) else value)
            if hasattr(type(module), "should_save_on_this_rank"):  # transformers would write on rank 0 and no other
                attributes["should_save_on_this_rank"] = bool
        return memo[id(self._state.model)], rebind(self._method)

    def _save(self, wholes: Mapping[int, Tensor]) -> None:
        model, method = self._copy(wholes)
        if given := self._options.get("state_dict"):
            self._set("state_dict", unpacked_state_dict(model, given))
        unpack_layers(model)
        with Alone(_NAME):
            self._result = method(*self._bound.args, **self._bound.kwargs)
