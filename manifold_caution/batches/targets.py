"""Which tensors a kernel can read by address, and how their points lie in memory."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._private import local_shard
from ..kernels import plan
from ..kernels.plan import Target
from ..weights import masters
from ..weights.layouts import is_dense, is_sharded, is_split_by_rows
from ..weights.padding import padding_is_mixed
from ..weights.views import View, as_matrix
from ..weights.weight import Weight

_HYPERBOLIC = {"ball": plan.BALL, "lorentz": plan.LORENTZ}
_known: WeakKeyDictionary[Weight, tuple[tuple, Target | None]] = WeakKeyDictionary()
"""The last answer for each weight. In a mixture of experts, the batches change at every step."""


def target_of(weight: Weight, tests_invariance: bool, keep_norm: bool) -> Target | None:
    """Describe a weight to the kernels, or return None if it is beyond them."""
    stored = local_shard(weight.param) if is_sharded(weight.param) else weight.param
    if not _holds_its_values(stored):
        return None
    key = forms([stored]), tests_invariance, keep_norm
    if (known := _known.get(weight)) is None or known[0] != key:
        known = _known[weight] = key, _describe(weight, stored, tests_invariance, keep_norm)
    return known[1]


def _describe(weight: Weight, stored: Tensor, tests: bool, keep_norm: bool) -> Target | None:
    param, form, ndim = weight.param, weight.kernel_form, weight.manifold.ndim
    if form is None or not is_dense(stored):
        return None
    if tests:
        held = plan.KEEP if keep_norm else plan.DRIFT
        return _laid_out(param, as_matrix(param.shape), 1, Target(plan.INVARIANT, 0, 0, 1, held))
    if weight.is_flat:
        return Target(plan.FLAT, 1, stored.numel())
    if form.kind == "sphere" and not padding_is_mixed(weight.view, weight.padding_row, ndim):
        held = plan.DRIFT if form.drifts else plan.KEEP if form.radius is None else plan.RESTORE
        target = Target(plan.SPHERE, 0, 0, 1, held, form.radius or 1.0)
        return _laid_out(param, weight.view, ndim, target)
    # Under a metric, rounding to half precision is the manifold's own business.
    is_plain = weight.view.rows_hold_points(ndim) or weight.padding_row is None
    if form.kind in _HYPERBOLIC and is_plain and not masters.has_master(weight):
        return _laid_out(param, weight.view, ndim, Target(_HYPERBOLIC[form.kind], 0, 0))
    return None


def _laid_out(param: Tensor, view: View, ndim: int, target: Target) -> Target | None:
    """Fill in where the points of `ndim` axes are, unless they are scattered."""
    length, row = view.point(ndim).numel(), param.shape[1:].numel()
    if (stride := view.stride_of_points(param.stride(), length)) is None:
        return None
    target = target._replace(length=length, stride=stride, whole_size=param.numel())
    if not is_sharded(param):
        return target._replace(points=param.numel() // length)
    if not (is_split_by_rows(param) and param.is_contiguous()):
        return None
    size = local_shard(param).numel()
    if row % (length * stride) == 0:
        return target._replace(points=size // length)
    if length * stride == param.numel() and row % stride == 0:
        return target._replace(points=stride, length=size // stride, spans_shards=True)
    return None


def forms(tensors: Sequence[Tensor]) -> list[tuple]:
    """Return all that must be known of each tensor before its memory is read by address."""
    return [(t.dtype, t.shape, t.stride(), t.get_device()) for t in tensors]


def have_forms(tensors: Sequence[Tensor], expected: list[tuple]) -> bool:
    """A quick test that implies `is_like` for each tensor."""
    return (
        all(type(t) is Tensor and t.layout is torch.strided for t in tensors)
        and forms(tensors) == expected
        and all(map(Tensor.data_ptr, tensors))
        and not any(map(Tensor.is_neg, tensors))
    )


def is_like(tensor: Tensor, model: Tensor, dtype: torch.dtype) -> bool:
    """Whether a kernel can read a tensor as one of this `dtype` that is laid out as `model` is."""
    if not _holds_its_values(tensor):
        return False
    found = tensor.dtype, tensor.device, tensor.shape
    in_order = (
        tensor.is_contiguous() and model.is_contiguous()
    ) or tensor.stride() == model.stride()
    return in_order and found == (dtype, model.device, model.shape)


def _holds_its_values(tensor: Tensor) -> bool:
    """Autograd may hand over a sparse tensor, a negation put off, or zeros with no memory."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    is_strided = tensor.layout is torch.strided and not tensor.is_neg()
    return is_strided and bool(tensor.data_ptr() or not tensor.numel())
