"""What is copied into PyTorch output when it uses it: arguments, weights and derivative rules."""

import functools

import numpy as np
import torch


def _device_of(*trees):
    """That of the first tensor, or None."""
    for tree in trees:
        if isinstance(tree, torch.Tensor):
            return tree.device
        parts = tree.values() if isinstance(tree, dict) else tree
        if isinstance(tree, (dict, list, tuple)) and (device := _device_of(*parts)):
            return device
    return None


def _tensor(x, dtype, device):
    """A number, an array or a tensor as a tensor."""
    if isinstance(x, torch.Tensor):
        return x.to(device, dtype)
    if not isinstance(x, (int, float, complex)):
        x = np.array(x, np.float32 if dtype == torch.bfloat16 else None)
    return torch.as_tensor(x, dtype=dtype, device=device)


def _shown(x):
    """For printing."""
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)[()]


def _without_autocast(function):
    """Each operation keeps the dtype that it has in JAX."""

    @functools.wraps(function)
    def run(*arguments, **keywords):
        device = _device_of(arguments, keywords)
        with torch.autocast(device.type if device and device.type != "meta" else "cpu", enabled=False):
            return function(*arguments, **keywords)

    return run


class _Weights(torch.nn.Module):
    """It is called for its parameters, so that the hooks of pruning and the like run."""

    def forward(self):
        return _parameters(self)


def _register(module, name, array):
    """Makes "layer/bias" the parameter `module.layer.bias`. A name that modules already have gets an underscore."""
    key, _, rest = name.partition("/")
    attributes = vars(module).setdefault("_attributes", {})
    if key not in attributes:
        attributes[key] = key
        while hasattr(module, attributes[key]):
            attributes[key] += "_"
        setattr(module, attributes[key], _Weights() if rest else torch.nn.Parameter(torch.tensor(array)))
    if rest:
        _register(getattr(module, attributes[key]), rest, array)


def _parameters(module):
    """As dicts within dicts."""
    parts = {key: getattr(module, attribute) for key, attribute in getattr(module, "_attributes", {}).items()}
    return {key: part() if isinstance(part, torch.nn.Module) else part for key, part in parts.items()}


class _WithoutDerivative(torch.autograd.Function):
    """Applies a function whose derivative could not be translated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(message, function, *inputs):
        outputs = function(*inputs)
        return tuple(y.clone() for y in outputs) if isinstance(outputs, tuple) else outputs.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx, *gradients):
        raise NotImplementedError(ctx.message)


class _WithRule(torch.autograd.Function):
    """Applies a function whose derivative is given by a forward and a backward pass, as with jax.custom_vjp."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function, forward, backward, *inputs):
        outputs = function(*inputs)
        # Autograd wants no argument back as it is.
        return tuple(y.clone() for y in outputs) if isinstance(outputs, tuple) else outputs.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.forward_pass, ctx.backward_pass = inputs[1:3]
        ctx.save_for_backward(*inputs[3:])

    @staticmethod
    def backward(ctx, *gradients):
        """Running the forward pass again keeps higher derivatives right. PyTorch's gradients are JAX's conjugates."""
        inputs, count = ctx.saved_tensors, len(gradients)
        results = _several(ctx.forward_pass(*inputs))
        cotangents = [g.conj_physical() for g, y in zip(gradients, results) if _is_inexact(y)]
        found = iter(_several(ctx.backward_pass(*results[count:], *cotangents)))
        return None, None, None, *[next(found).conj_physical() if _is_inexact(x) else None for x in inputs]


def _several(results):
    return results if isinstance(results, tuple) else (results,)


def _is_inexact(x):
    return x.is_floating_point() or x.is_complex()
