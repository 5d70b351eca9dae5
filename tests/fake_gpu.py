"""Devices for a machine that has none: CPU tensors carry a label, and mix-ups are errors."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CPU = torch.device("cpu")
INDEXING = ("__getitem__", "__setitem__")  # an index may be on the CPU
ANYWHERE = ("copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "backward")


def label(tensor):
    return getattr(tensor, "pretended", CPU)


def as_device(value):
    return torch.device(value) if isinstance(value, torch.device | str) else None


class FakeGpus(TorchFunctionMode):
    """They are as strict as Apple's: no float64, no linear algebra, and no `.numpy()`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return self.attribute(function, function.__self__.__name__, *args)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        target = as_device(kwargs.get("device"))
        kwargs |= {"device": CPU} if target else {}
        if name in ("to", "cpu", "type_as"):
            named = [label(x) if torch.is_tensor(x) else as_device(x) for x in args[1:]]
            target = CPU if name == "cpu" else target or next(filter(None, named), label(args[0]))
            args = [CPU if as_device(x) else x for x in args]
        elif name in ANYWHERE:
            target = label(tensors[0])
        elif name == "grad":
            found = function(*args, **kwargs)
            return tuple(map(self.labelled, found, map(label, args[1])))
        elif target is None:
            target = self.common(name, tensors)
        if name == "_parse_to":  # `module.to(tensor)` asks this where the tensor is
            return as_device(args[0]) or target, *function(*args, **kwargs)[1:]
        if target != CPU and (name in ("numpy", "__array__") or name.startswith("linalg_")):
            assert "norm" in name, f"{name} on {target}"
        result = function(*args, **kwargs)
        if (
            torch.is_tensor(result)
            and any(result is x for x in tensors)
            and label(result) != target
        ):
            result = result.clone()  # a move makes a copy
        for one in tree_leaves(result):
            self.labelled(one, target)
        return result

    def attribute(self, function, name, tensor, *value):
        if name == "device":
            return label(tensor)
        if name == "is_cpu":
            return label(tensor) == CPU
        if name == "data" and value:
            tensor.pretended = label(value[0])
        return self.labelled(function(tensor, *value), label(tensor))

    def common(self, name, tensors):
        found = {label(x) for x in tensors if x.ndim or label(x) != CPU}
        if name in INDEXING and label(tensors[0]) != CPU:
            found -= {CPU}
        assert len(found) <= 1, f"{name} mixes {found}"
        return next(iter(found), CPU)

    def labelled(self, value, device):
        if torch.is_tensor(value):
            assert device == CPU or value.dtype != torch.float64, f"float64 on {device}"
            value.pretended = device
        return value


def place(module, device):
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.pretended = torch.device(device)
    return module


def split_off(modules, device):
    """As accelerate does: each of these modules moves its own inputs."""

    def move(module, args, kwargs):
        return tree_map(lambda x: x.to(device) if torch.is_tensor(x) else x, (args, kwargs))

    for module in modules:
        place(module, device).register_forward_pre_hook(move, with_kwargs=True)
