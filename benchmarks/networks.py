"""Networks with closed-over weights on the cpp target, beside jax.jit and, for the convolutional ones, ONNX Runtime."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from contenders import Batch, normal, on_jax, race

import jaxtrans
from jaxtrans_cpp.building.toolchain import available_cores

_seeds = itertools.count()


def weight(*shape, fan_in):
    return normal(*shape, seed=next(_seeds)) / np.float32(fan_in**0.5)


class Convolution:
    """With a bias and a ReLU, on channels-first images. With `is_residual`, it adds its input."""

    def __init__(self, channels, features, side=3, stride=1, groups=1, is_residual=False):
        self.kernel = weight(features, channels // groups, side, side, fan_in=side * side * channels // groups)
        self.bias = weight(features, fan_in=100)
        self.stride, self.groups, self.padding, self.is_residual = stride, groups, side // 2, is_residual

    def __call__(self, x):
        padding = [(self.padding, self.padding)] * 2
        y = jax.lax.conv_general_dilated(x, self.kernel, [self.stride] * 2, padding, feature_group_count=self.groups)
        y += self.bias[:, None, None]
        return jax.nn.relu(y + x if self.is_residual else y)

    def onnx_nodes(self, x, y):
        node, tensor = onnx.helper.make_node, onnx.numpy_helper.from_array
        geometry = {"strides": [self.stride] * 2, "pads": [self.padding] * 4, "group": self.groups}
        return [
            node("Constant", [], [f"{y}_kernel"], value=tensor(self.kernel)),
            node("Constant", [], [f"{y}_bias"], value=tensor(self.bias)),
            node("Conv", [x, f"{y}_kernel", f"{y}_bias"], [f"{y}_sums"], **geometry),
            node("Sum", [f"{y}_sums", *([x] if self.is_residual else [])], [f"{y}_total"]),
            node("Relu", [f"{y}_total"], [y]),
        ]


def residual_layers():
    layers = [Convolution(3, 48, side=5, stride=2), Convolution(48, 48, stride=2)]
    for width in (48, 96, 192):
        layers += [Convolution(width, width, is_residual=True) for _ in range(3)]
        layers.append(Convolution(width, 2 * width, stride=2))
    return layers


def separable_layers():
    layers = [Convolution(3, 32, stride=2)]
    for width, wider in itertools.pairwise([32, 64, 128, 128, 256, 256, 512, 512]):
        layers.append(Convolution(width, width, stride=1 if wider == width or width == 32 else 2, groups=width))
        layers.append(Convolution(width, wider, side=1))
    return layers


def on_onnx(layers, image):
    nodes = [node for k, layer in enumerate(layers) for node in layer.onnx_nodes(f"x{k}", f"x{k + 1}")]
    ends = [("x0", image.shape), (f"x{len(layers)}", None)]
    first, last = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in ends)
    graph = onnx.helper.make_graph(nodes, "network", [first], [last])
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = available_cores()
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda: session.run(None, {"x0": image})[0]


def dense(rows, columns, dtype):
    """A layer whose weights are stored as `dtype`."""
    w = weight(rows, columns, fan_in=rows)
    if dtype != "int8":
        stored = jnp.asarray(w, dtype)
        return lambda x: x @ stored.astype(x.dtype)
    scales = np.abs(w).max(0) / 127
    stored = jnp.asarray(np.round(w / scales), dtype)
    return lambda x: x @ (stored.astype(x.dtype) * scales)


def transformer(depth, width, dtype="float32"):
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    blocks = [[dense(*shape, dtype) for shape in shapes] for _ in range(depth)]

    def forward(x):
        for project, merge, widen, narrow in blocks:
            q, k, v = project(jax.nn.standardize(x)).reshape(-1, 3, width // 64, 64).transpose(1, 2, 0, 3)
            x += merge((jax.nn.softmax(q @ k.mT / 8) @ v).swapaxes(0, 1).reshape(x.shape))
            x += narrow(jax.nn.gelu(widen(jax.nn.standardize(x))))
        return x

    return forward


def report(title, function, x, example=None, layers=None):
    program = jaxtrans.transpile(function, x if example is None else example, target="cpp", name="network")
    calls = [lambda: program(x), on_jax(jax.jit(function), [x]), *([on_onnx(layers, x)] if layers else [])]
    expected = np.asarray(calls[1]())
    for call in calls:
        np.testing.assert_allclose(call(), expected, atol=1e-3 * np.abs(expected).max())
    ours, *others = race(*map(Batch, calls))
    print(f"| {title} | {ours * 1e3:.3g} ms | {' | '.join(f'{seconds / ours:.3g}x' for seconds in others)} |")


def main():
    print("| Network | cpp | Times as fast as jax.jit | As ONNX Runtime |")
    for title, layers in [("residual", residual_layers()), ("separable", separable_layers())]:
        network = functools.partial(functools.reduce, lambda x, layer: layer(x), layers)
        report(title, lambda image, network=network: network(image), normal(1, 3, 200, 200), layers=layers)
    encoder, tokens = transformer(4, 320), normal(150, 320)
    report("encoder", encoder, tokens)
    report("symbolic length", encoder, tokens, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 320"), np.float32))
    for dtype in ("float32", "float16", "bfloat16", "int8"):
        report(f"one token, {dtype}", transformer(6, 832, dtype), normal(1, 832))


if __name__ == "__main__":
    main()
