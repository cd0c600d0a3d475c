"""How one tensor holds several problems or weights, each with its own sums and its own α."""

import itertools

import torch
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


class Tiles(Parts):
    """Parts of these `sizes`, each of which fills some rows of a matrix. The last has padding."""

    def __init__(self, sizes: list[int], device: torch.device) -> None:
        super().__init__(1)
        # Near the root of the greatest size, a part has as little padding as it has rows.
        self.sizes, self.width = sizes, 2 ** (max(sizes).bit_length() // 2)
        heights = [-(-size // self.width) for size in sizes]
        tops = [0, *itertools.accumulate(heights)]
        self.starts = [top * self.width for top in tops[:-1]]
        size, height, top = torch.tensor([sizes, heights, tops[:-1]], device="cpu")
        owner, rank = torch.repeat_interleave(height), torch.arange(max(heights), device="cpu")
        filled = size[owner] - (torch.arange(tops[-1], device="cpu") - top[owner]) * self.width
        # Each part's rows, and then one past the last.
        rows = torch.where(rank < height[:, None], top[:, None] + rank, tops[-1])
        self._columns = torch.arange(self.width, device=device)
        middles = top * self.width + (size - 1) // 2
        self._size, self._owner, self._filled, self._rows, self._middles = (
            table.to(device) for table in (size, owner.int(), filled[:, None], rows, middles)
        )

    def _without_padding(self, a: Tensor, fill: float) -> Tensor:
        return a.where(self._columns < self._filled, fill)

    def total(self, a: Tensor) -> Tensor:
        by_row = self._without_padding(a, 0).sum(-1)
        return torch.nn.functional.pad(by_row, (0, 1))[self._rows].sum(-1)

    def size(self, a: Tensor) -> Tensor:
        return self._size.to(a.dtype)

    def median(self, a: Tensor) -> Tensor:
        if a.is_cpu:
            spans = zip(self.starts, self.sizes, strict=True)
            return torch.stack([a.view(-1)[start : start + n].median() for start, n in spans])
        return self.sorted_median(a)

    def sorted_median(self, a: Tensor) -> Tensor:
        """Find all the medians by two sorts, which a GPU does sooner than a selection for each."""
        values, places = self._without_padding(a, torch.inf).view(-1).sort()
        by_part = self._owner[places // self.width].argsort(stable=True)
        return values[by_part[self._middles]]

    def spread(self, values: Tensor, like: Tensor) -> Tensor:
        return super().spread(values[self._owner] if values.ndim else values, like)
