"""Random networks on small whole numbers, whose results are exact whatever the order of a sum.

A seed chooses the layers and their layouts, the type of the weights, whether those are closed over, a symbolic size,
a gradient, and numbers that are not finite.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.exact_programs import SMALL_MACHINE, tame

CHANNELS = (1, 3, 4, 8, 16, 17, 24, 40, 70)


class RandomNetwork:
    def __init__(self, seed):
        choose = self._choose = random.Random(seed)
        self._numbers, self._shapes, self._layers = np.random.default_rng(seed), [], []
        self.dtype = choose.choice(["float32"] * 5 + ["float64"])
        narrow = ["bfloat16", "float16", "int8", "uint8"] * (self.dtype == "float32")
        self._weight_type = choose.choice([self.dtype] * 4 + narrow)
        self.machine = {key: value for key, value in SMALL_MACHINE.items() if seed % 2 and choose.random() < 0.75}
        self._is_gradient, self._closes_over = choose.random() < 0.25, choose.random() < 0.7
        rank = choose.choice([1, 2, 2, 2, 3])
        shape = [choose.choice([1, 2, 5]), *(choose.randint(4, [0, 90, 19, 7][rank]) for _ in range(rank))]
        shape.append(choose.choice(CHANNELS))
        self._is_symbolic = choose.random() < 0.35
        self._symbolic_axis = choose.choice([0, 0, 1]) if self._is_symbolic and not self._is_gradient else 0
        self.x = self._whole(shape, self.dtype)
        # In float64, XLA makes one dense kernel of all groups, whose zeros spread NaN from one group to the others.
        if not self._is_gradient and choose.random() < 0.3 and self.dtype == "float32":
            self.x.flat[self._numbers.integers(self.x.size, size=2)] = np.nan, np.inf
        channels = shape[-1]
        for _ in range(choose.randint(2, 4)):
            channels = choose.choice([self._convolution] * 3 + [self._dense] * 2 + [self._stack])(rank, channels)
        self.weights = [jnp.asarray(self._whole(shape, dtype)) for shape, dtype in self._shapes]
        self.arguments = (self.x,) if self._closes_over else (self.x, self.weights)
        self.sizes = [shape[self._symbolic_axis]] * self._is_symbolic

    @property
    def types(self):
        shape = list(self.x.shape)
        if self._is_symbolic:
            least = 4 if self._symbolic_axis else 1
            (shape[self._symbolic_axis],) = jax.export.symbolic_shape("n", constraints=[f"n >= {least}"])
        return jax.ShapeDtypeStruct(shape, self.dtype), *self.arguments[1:]

    def _whole(self, shape, dtype):
        return self._numbers.integers(0 if dtype == "uint8" else -2, 3, shape).astype(jnp.dtype(dtype))

    def _weight(self, *shape, dtype=None):
        """Gives a function from the list of weights to this one, widened."""
        self._shapes.append((shape, dtype or self._weight_type))
        number = len(self._shapes) - 1
        return lambda weights: weights[number].astype(self.dtype)

    def _epilogue(self, features, axis=-1):
        bias, scale = self._weight(features, dtype=self.dtype), self._weight(features, dtype=self.dtype)

        def along(vector, y):
            return jnp.moveaxis(vector.reshape(*[1] * (y.ndim - 1), -1), -1, axis)

        steps = [
            lambda y, weights: y + along(bias(weights), y),
            lambda y, weights: y * along(abs(scale(weights)) - bias(weights), y),
            lambda y, weights: jax.nn.relu(y),
            lambda y, weights: jax.nn.relu6(y),
        ]
        chosen = [step for step in steps if self._choose.random() < 0.4]

        def epilogue(y, weights):
            for step in chosen:
                y = step(y, weights)
            return y

        return epilogue

    def _convolution(self, rank, channels):
        choose, space = self._choose, "HWD"[:rank]
        is_plain = choose.random() < 0.3
        groups = choose.choice([1, 1, channels, *(k for k in (2, 4) if channels % k == 0)])
        features = channels if groups == channels > 1 else groups * choose.choice(CHANNELS[: 9 if groups == 1 else 5])
        taps = [3 if is_plain else choose.choice([1, 1, 2, 3, 3, 5]) for _ in space]
        strides, gaps, spreads = ([1 if is_plain else choose.choice([1, 1, 2]) for _ in space] for _ in range(3))
        spreads = spreads if choose.random() < 0.3 else [1] * rank
        if self._symbolic_axis:
            strides[0] = 1
        padding = [
            ((k - 1) * gap // 2, (k - 1) * gap // 2 + choose.randint(1, 2) - k % 2) for k, gap in zip(taps, gaps)
        ]
        image_layout = choose.choice([f"N{space}C", f"N{space}C", f"NC{space}", f"C{space}N"])
        kernel_layout = choose.choice([f"{space}IO", f"OI{space}", f"O{space}I"])
        sides = {"I": channels // groups, "O": features, **dict(zip(space, taps))}
        kernel, flips = self._weight(*map(sides.get, kernel_layout)), choose.random() < 0.2
        epilogue, pools = self._epilogue(features, image_layout.index("C")), choose.random() < 0.2

        def layer(x, weights):
            x = jnp.einsum(f"N{space}C->{image_layout}", x)
            w = jnp.flip(kernel(weights), kernel_layout.index("H")) if flips else kernel(weights)
            layouts = image_layout, kernel_layout, image_layout
            y = epilogue(lax.conv_general_dilated(x, w, strides, padding, spreads, gaps, layouts, groups), weights)
            if pools:
                y = lax.reduce_window(y, 0.0, lax.add, [1 + (k in space) for k in image_layout], [1] * y.ndim, "SAME")
            return jnp.einsum(f"{image_layout}->N{space}C", y)

        self._layers.append(layer)
        return features

    def _product(self, channels, features):
        form = self._choose.randrange(4)
        shapes = (channels, features), (features, channels), (features, channels), (channels, features + 3)
        matrix, epilogue = self._weight(*shapes[form]), self._epilogue(features)
        products = [
            lambda x, w: x @ w,
            lambda x, w: x @ w.T,
            lambda x, w: jnp.vectorize(lambda row: w @ row, signature="(i)->(o)")(x),
            lambda x, w: x @ w[:, 2:-1],
        ]
        return lambda x, weights: epilogue(products[form](x, matrix(weights)), weights)

    def _dense(self, rank, channels):
        features = self._choose.choice(CHANNELS)
        product, takes_one_row = self._product(channels, features), self._choose.random() < 0.3
        if takes_one_row:
            self._layers.append(lambda x, weights: x[..., :1] + product(x[(slice(1),) * (x.ndim - 1)], weights))
        else:
            self._layers.append(product)
        return features

    def _stack(self, rank, channels):
        """Like layers, in a loop of Python's or of JAX's."""
        matrices = [self._weight(channels, channels) for _ in range(4)]
        form, block = self._choose.randrange(3), jax.jit(lambda w, x: tame(x + jax.nn.relu(x @ w)))

        def layer(x, weights):
            if form == 0:
                return lax.scan(lambda x, w: (block(w, x), None), x, jnp.stack([each(weights) for each in matrices]))[0]
            if form == 1:
                return lax.fori_loop(0, 3, lambda _, x: block(matrices[0](weights) + matrices[1](weights), x), x)
            for matrix in matrices:
                x = block(matrix(weights), x)
            return x

        self._layers.append(layer)
        return channels

    def _forward(self, x, weights):
        outputs = []
        for layer in self._layers:
            outputs.append(layer(x, weights))
            x = tame(outputs[-1])
        return outputs[-1]

    def function(self, x, *given):
        weights = given[0] if given else self.weights
        if not self._is_gradient:
            return self._forward(x, weights)
        trained = [w.astype(self.dtype) for w in weights]
        y, pull_back = jax.vjp(self._forward, x, trained) if given else jax.vjp(lambda x: self._forward(x, weights), x)
        return y, pull_back(tame(y) + 1)
