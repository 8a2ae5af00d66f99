"""Two modes of torch's that decide where each operation runs.

`Devices` sees calls as Python makes them, and answers all that names a device. `Operations` sees what they come down
to: it refuses mixed devices, marks results, and in a capture records the work in place of doing it.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.pretend_card.graphs import allocated, capturing, forbid_in_capture, use_workspace
from tests.pretend_card.memory import PINNED, has_mark, is_on_card, mark, really

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)
GENERATOR = torch.Generator()
_PROPERTIES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_FROM_VALUES = ("tensor", "as_tensor", "asarray", "new_tensor")
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READS = (aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select)
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm)


def _names_the_card(device):
    return type(device) in (torch.device, str, int) and (type(device) is int or torch.device(device).type == "cuda")


class Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        first = arguments[0] if arguments else None
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            return _PROPERTIES[asked] if asked in _PROPERTIES and is_on_card(first) else function(*arguments)
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(first, Tensor) and not first.is_meta:
            return _convert(name, first, arguments[1:], options)
        if name in ("numpy", "__array__") and is_on_card(first):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist" and is_on_card(first):
            forbid_in_capture("reading a value")
            with really():
                return function(first)

        device = options.get("device")
        if device is None and function in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        is_new = name != "_parse_to" and (_names_the_card(device) or (name == "new_tensor" and device is None))
        is_new = is_new and (device is not None or is_on_card(first))
        generator = options.get("generator")
        if generator is not None and (generator is GENERATOR) != (is_new or is_on_card(first)):
            raise RuntimeError("Expected a generator of the tensor's device")
        if is_new:
            return _create(name, function, arguments, options | {"device": "cpu"})
        if device is not None and is_on_card(first) and name != "_parse_to":  # like a tensor of the card, elsewhere
            with really():
                return function(*arguments, **options)
        is_pinned = options.pop("pin_memory", False)
        result = function(*arguments, **options)
        return mark(result, PINNED) if is_pinned else result


def _convert(name, tensor, arguments, options):
    copy = options.pop("copy", False)
    if name in ("cpu", "cuda"):
        arguments, options = (name,), {}
    device, dtype, _, memory_format = torch._C._nn._parse_to(*arguments, **options)
    if arguments and is_on_card(arguments[0]):
        device = DEVICE
    changes = {"dtype": dtype or tensor.dtype, "memory_format": memory_format or torch.preserve_format}
    if device is None or (device.type != "meta" and (device.type == "cuda") == is_on_card(tensor)):
        return tensor.to(**changes, copy=copy)
    forbid_in_capture("a pageable copy")
    with really():
        moved = tensor.to("meta" if device.type == "meta" else "cpu", **changes, copy=True)
    return allocated(moved) if device.type == "cuda" else moved


def _create(name, function, arguments, options):
    if name in _FROM_VALUES and isinstance(arguments[-1], Tensor):
        return _convert("to", arguments[-1], (DEVICE, options.get("dtype")), {"copy": name != "as_tensor"})
    if name in _FROM_VALUES:
        forbid_in_capture("a pageable copy")
    if name.startswith("rand"):
        options["generator"] = GENERATOR
    with really():
        tensor = allocated(function(*arguments, **options))
        if (graph := capturing()) and "empty" not in name:
            content = tensor.clone()
            graph.record(lambda target: target.copy_(content), tensor)
            graph.torch_operations.append(name)
    return tensor


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        kind = operation.overloadpacket
        if not any(map(is_on_card, tensors)) or kind is aten._has_compatible_shallow_copy_type:
            return operation(*arguments, **options)
        _check_devices(kind, tensors, arguments, options)
        if kind in _READS:
            forbid_in_capture("reading a value")
        if kind in _PRODUCTS:
            use_workspace()
        run = _product_in_float32 if operation is aten.mm.dtype_out else operation
        writes = any(one.alias_info and one.alias_info.is_write for one in operation._schema.arguments)
        if (graph := capturing()) and not operation.is_view and "empty" not in kind.__name__:
            graph.torch_operations.append(kind.__name__)
            return _record(graph, run, writes, arguments, options)
        result = run(*arguments, **options)
        return (
            result if writes else tree_map_only(Tensor, lambda one: one if is_on_card(one) else allocated(one), result)
        )


def _check_devices(kind, tensors, arguments, options):
    is_masked = kind in _INDEXING and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    copies_scalars = kind is aten.copy_ or (kind in _INDEXING and not is_masked)  # others take one as an argument
    of_the_host = [tensor for tensor in tensors if (tensor.dim() or copies_scalars) and not is_on_card(tensor)]
    if not of_the_host:
        return
    if kind is aten.copy_:
        is_asynchronous = options.get("non_blocking") or any(arguments[2:])
        if not (is_asynchronous and has_mark(of_the_host[0], PINNED)):
            forbid_in_capture("a pageable copy")
    elif kind in _INDEXING and is_on_card(tensors[0]):
        forbid_in_capture("a pageable copy of an index")
    else:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {kind}")


def _record(graph, run, writes, arguments, options):
    """Gives what the operation would, with no values in it yet."""
    if writes:
        graph.record(run, *arguments, **options)
        return options.get("out", arguments[0])

    def without_values(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def allocate(shaped):
        return allocated(torch.empty_strided(shaped.shape, shaped.stride(), dtype=shaped.dtype, device="cpu"))

    def run_into(results, arguments, options):
        for kept, new in zip(tree_leaves(results), tree_leaves(run(*arguments, **options)), strict=True):
            kept.copy_(new)

    with really():
        shaped_arguments, shaped_options = tree_map_only(Tensor, without_values, (arguments, options))
        results = tree_map_only(Tensor, allocate, run(*shaped_arguments, **shaped_options))
    graph.record(run_into, results, arguments, options)
    return results


def _product_in_float32(left, right, dtype, out):
    """Only a card has a product from 16 bits to 32."""
    return out.copy_(left.float() @ right.float())
