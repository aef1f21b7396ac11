"""What is copied into PyTorch output when it uses it: arguments, weights and derivative rules."""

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


def _register(module, name, array):
    """Makes "layer/bias" the parameter `module.layer.bias`."""
    *parents, key = name.split("/")
    for parent in parents:
        module = module._modules.setdefault(parent, torch.nn.Module())
    module._parameters[key] = torch.nn.Parameter(torch.tensor(array))


def _parameters(module):
    """As dicts within dicts."""
    return {**module._parameters, **{key: _parameters(part) for key, part in module._modules.items()}}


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
