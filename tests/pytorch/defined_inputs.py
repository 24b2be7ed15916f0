"""Takes out of an operator's sample the planted values for which torch has no one answer.

Each rule gets the sample, and a function that restores one of its inputs where a mask is true.
"""

import torch


def _distances(sample, restore):
    """At p = inf, `cdist` drops a NaN difference, which `pdist` and `vector_norm` keep.

    At p = 2, an infinity gives NaN by matmul and an infinity otherwise.
    """
    a, b = sample.inputs
    if sample.args[1:2] == (torch.inf,):
        restore(0, a.isnan())
        restore(1, b.isnan() | (b[..., None] == a[a.isinf()].unique()).any(-1))
    elif sample.args[1:2] in ((), (2,)):
        restore(0, a.isinf())
        restore(1, b.isinf())


def _group_norm(sample, restore):
    """The kernel expands `(x - mean) * weight`, so an infinite weight can give inf - inf.

    The documented formula and `layer_norm` give an infinity.
    """
    if torch.is_tensor(sample.kwargs.get("weight", sample.args[0])):
        restore(1, sample.inputs[1].isinf())


def _native_group_norm(sample, restore):
    """The mean of a group with an infinity is that or NaN, by its place and the memory format."""
    restore(0, sample.inputs[0].isinf())
    _group_norm(sample, restore)


def _attention(sample, restore):
    """The kernels differ in whether a hidden score or value that is not finite gives NaN.

    An infinite value with a subnormal weight gives NaN or not, as subnormals are flushed or not.
    """
    queries, keys, values = sample.inputs[:3]
    if sample.kwargs.get("is_causal"):
        later = torch.arange(keys.shape[-2])[:, None] > 0
        restore(0, queries.isinf())
        restore(1, ~keys.isfinite() & later)
        restore(2, ~values.isfinite() & later)
    if values.isinf().any():
        queries, keys, _, *mask = sample.inputs
        identity = torch.eye(keys.shape[-2], dtype=keys.dtype).expand(*keys.shape[:-1], -1)
        weights = sample(queries, keys, identity, *mask)[0]
        faint = (weights > 0) & (weights < torch.finfo(torch.float32).tiny)
        restore(2, values.isinf() & faint.flatten(0, -2).any(0)[:, None])


def _unique(sample, restore):
    """Slices are sorted by `<`, which is no order once there is a NaN."""
    if sample.kwargs.get("dim") is not None:
        restore(0, sample.inputs[0].isnan())


def _search(position):
    def rule(sample, restore):
        """A bisection needs a sorted sequence, and no place in one is right for a NaN."""
        restore(position, sample.inputs[position].isnan())
        ordered, order = sample.inputs[position].sort()
        if sample.kwargs.get("sorter") is None:
            sample.inputs[position] = ordered
        else:
            sample.inputs[-1] = order

    return rule


_RULES = {
    "cdist": _distances,
    "nn.functional.group_norm": _group_norm,
    "native_group_norm": _native_group_norm,
    "nn.functional.scaled_dot_product_attention": _attention,
    "unique": _unique,
    "searchsorted": _search(0),
    "bucketize": _search(1),
}


def keep_defined(name, sample, plain):
    """`plain` has the sample's inputs as they were before any value was planted."""

    def restore(position, mask):
        sample.inputs[position] = torch.where(mask, plain[position], sample.inputs[position])

    if name in _RULES:
        _RULES[name](sample, restore)
