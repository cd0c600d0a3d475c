"""How one tensor holds several problems or weights, each with its own sums and its own α."""

from torch import Tensor


class Parts:
    """The parts lie along the first `batch_dims` axes. With none, the tensor is one part."""

    def __init__(self, batch_dims: int = 0) -> None:
        self.batch_dims = batch_dims

    def total(self, a: Tensor) -> Tensor:
        """Return the sum of each part."""
        axes = tuple(range(self.batch_dims, a.ndim))
        return a.sum(axes) if axes else a.clone()

    def size(self, a: Tensor) -> Tensor | int:
        """Return the number of entries in each part."""
        return a.shape[self.batch_dims :].numel()

    def median(self, a: Tensor) -> Tensor:
        """Return the lower median of each part."""
        if not self.batch_dims:
            return a.median()
        return a.reshape(*a.shape[: self.batch_dims], -1).median(-1).values

    def spread(self, values: Tensor, like: Tensor) -> Tensor:
        """Shape one number for each part so that it broadcasts against `like`."""
        if not values.ndim:
            return values  # which torch takes as a plain number, on any device
        values = values.to(like.device, like.dtype.to_real())
        return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


WHOLE = Parts()
