"""What is copied into PyTorch output when it uses it, where PyTorch's answer is not JAX's."""

import torch


def _divide(a, b):
    """Integer division towards zero. Dividing by zero sets every bit."""
    is_minus_one = (b < 0) & (b == -1)
    quotient = torch.div(a, torch.where((b == 0) | is_minus_one, 1, b), rounding_mode="trunc")
    return torch.where(b == 0, ~torch.zeros_like(quotient), torch.where(is_minus_one, -a, quotient))


def _remainder(a, b):
    """The integer remainder with the sign of `a`. Dividing by zero leaves `a`."""
    return a - b * _divide(a, b)


def _divmod_uint64(a, b):
    """Half of `a` fits in int64. Twice its quotient is too small by at most 1."""
    a, b, top = a.view(torch.int64), b.view(torch.int64), -(2**63)
    quotient = torch.where(b > 0, ((a >> 1) & ~top) // b.clamp(min=1) * 2, 0)
    quotient = torch.where(b == 0, -1, quotient + (((a - quotient * b) ^ top) >= (b ^ top)))
    return quotient.view(torch.uint64), (a - quotient * b).view(torch.uint64)


def _shift_in_zeros(x, count):
    """Shifts a signed integer to the right as if it had no sign."""
    half = (x >> 1) & torch.iinfo(x.dtype).max
    return torch.where(count == 0, x, half >> (count - 1))


def _saturate(x, dtype):
    """Converts floats to integers, stopping at the type's ends. NaN gives 0."""
    x, limits = x.to(torch.promote_types(x.dtype, torch.float32)), torch.iinfo(dtype)
    too_large = x >= float(limits.max)
    inside = torch.where(x.isnan() | too_large, 0.0, x.clamp(min=float(limits.min)))
    return torch.where(too_large, torch.tensor(limits.max, dtype=dtype, device=x.device), inside.to(dtype))


def _maximum(a, b):
    """torch.maximum, with 0.0 above -0.0."""
    return torch.where((a == 0) & (b == 0), (a + b) / 2, torch.maximum(a, b))


def _minimum(a, b):
    return -_maximum(-a, -b)


def _sign(x):
    """torch.sign, but NaN and -0.0 stay."""
    return torch.where((x == 0) | x.isnan(), x.detach(), torch.sign(x))


def _digamma(x):
    """torch.digamma, but NaN at the pole 0 as at the others."""
    return torch.where(x == 0, torch.nan, torch.digamma(x))


def _integer_einsum(formula, a, b):
    """Only the CPU multiplies matrices of integers."""
    if a.is_cpu or a.is_meta:
        return torch.einsum(formula, a, b).to(a.dtype)
    return _integer_einsum(formula, a.cpu(), b.cpu()).to(a.device)


def _without_tf32(convolve, x, kernel, **options):
    """Unless `allow_tf32` is switched off, cuDNN keeps only 10 bits of a float32, in the backward pass too."""
    if x.is_cuda and x.dtype == torch.float32 and torch.backends.cudnn.allow_tf32:
        return convolve(x.double(), kernel.double(), **options).float()
    return convolve(x, kernel, **options)


def _fold(combine, x, dims, identity):
    """Reduces by combining halves."""
    for dim in sorted(dims, reverse=True):
        x = x.movedim(dim, 0)
        while len(x) != 1:
            x = torch.cat([x, x.new_full((2 - len(x) if len(x) < 2 else len(x) % 2, *x.shape[1:]), identity)])
            x = combine(*x.chunk(2))
        x = x[0]
    return x


def _sort_together(tensors, dim, num_keys):
    """Sorts stably by the first `num_keys` tensors, and moves the others along."""
    order = None
    for key in reversed([part for x in tensors[:num_keys] for part in ((x.real, x.imag) if x.is_complex() else (x,))]):
        step = torch.argsort(key if order is None else key.gather(dim, order), dim=dim, stable=True)
        order = step if order is None else order.gather(dim, step)
    return [x.gather(dim, order) for x in tensors]


def _top_k(x, k, dim):
    """Floats go by their bits, so that -0.0 < 0.0; of equal elements the earlier comes first."""
    bits = x.detach().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])
    rank = torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
    order = torch.argsort(rank, dim=dim, descending=True, stable=True).narrow(dim, 0, k)
    return x.gather(dim, order), order.int()


def _solve(a, b):
    """As jnp.linalg.solve: only a `b` with one axis is a vector, and a singular matrix raises no error."""
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    return torch.linalg.solve_ex(a, b.expand(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])).result


def _cholesky(a):
    """NaN where `a` is not positive definite."""
    factor, info = torch.linalg.cholesky_ex(a)
    return torch.where(info[..., None, None] == 0, factor, torch.nan).tril()


def _lu(a):
    """The factors in one matrix, the pivots, and the order of the rows."""
    lu, pivots, _ = torch.linalg.lu_factor_ex(a)
    order = torch.lu_unpack(lu.detach(), pivots, unpack_data=False)[0].real.argmax(-2)
    return lu, pivots - 1, order.int()


def _or_nan(factorize, a):
    """NaN for a matrix that is not finite, where PyTorch would raise an error."""
    is_finite = a.isfinite().all(-1).all(-1)
    parts = factorize(torch.where(is_finite[..., None, None], a, 0))
    return [
        torch.where(is_finite.reshape(is_finite.shape + (1,) * (x.ndim - is_finite.ndim)), x, torch.nan) for x in parts
    ]


def _eigh(a, triangle):
    """The vectors, and then the values."""
    return _or_nan(lambda a: torch.linalg.eigh(a, triangle), a)[::-1]


def _svd(a, full_matrices):
    u, s, vh = _or_nan(lambda a: torch.linalg.svd(a, full_matrices), a)
    return s, u, vh


def _svdvals(a):
    return _or_nan(lambda a: [torch.linalg.svdvals(a)], a)[0]
