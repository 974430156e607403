"""Sparse and jagged tensors as the dense ones that they consist of. A graph holds only those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

COO, CSR, CSC = "sparse_coo", "sparse_csr", "sparse_csc"
# The names of an input without elements that carries a sparse input's shape, and so says which layout was traced.
SHAPE_PARTS = ("coo_shape", "coalesced_coo_shape", "csr_shape", "csc_shape")


@dataclass
class SparseArray:
    """A sparse tensor in a result. Its parts are tensors of a trace, or the arrays of a run."""

    # `sparse_coo`, `sparse_csr` or `sparse_csc`.
    layout: str
    shape: tuple[Any, ...]
    # COO has a row for each sparse axis. CSR has each entry's column, and CSC its row.
    indices: Any
    values: Any
    # Where the entries of each row of CSR, or each column of CSC, begin.
    offsets: Any = None
    # Whether the entries are known to be sorted, with no position twice.
    is_coalesced: bool = True

    @property
    def dtype(self) -> Any:
        """That of the values."""
        return self.values.dtype

    @property
    def nnz(self) -> Any:
        """The number of entries, for each matrix of a batch."""
        return self.indices.shape[-1]

    @property
    def parts(self) -> dict[str, Any]:
        """The dense tensors, by the names of their fields."""
        offsets = {} if self.offsets is None else {"offsets": self.offsets}
        return {**offsets, "indices": self.indices, "values": self.values}

    @property
    def shape_part(self) -> str:
        """The one of `SHAPE_PARTS` that goes with it."""
        prefix = "coalesced_" if self.layout == COO and self.is_coalesced else ""
        return f"{prefix}{self.layout.removeprefix('sparse_')}_shape"

    def to_dense(self) -> Any:
        """The result of a run as a dense NumPy array."""
        import numpy as np

        dense, values = np.zeros(self.shape, self.dtype), self.values
        if self.layout == COO:
            # A leading axis serves a tensor with no sparse axes, all of whose entries add up.
            np.add.at(dense[None], (np.zeros(self.nnz, int), *self.indices), values)
            return dense
        for batch in np.ndindex(self.offsets.shape[:-1]):
            counts = np.diff(self.offsets[batch])
            position = np.repeat(np.arange(len(counts)), counts), self.indices[batch]
            np.add.at(dense[batch], position if self.layout == CSR else position[::-1], values[batch])
        return dense


@dataclass
class JaggedArray:
    """A jagged nested tensor in a result: sequences that lie one after another along an axis of `values`."""

    values: Any
    # Where each sequence begins, and where the last ends.
    offsets: Any
    # Only if there are gaps between the sequences.
    lengths: Any = None
    # The ragged one of the nested tensor's axes, whose first is the batch.
    axis: int = 1
    # Where PyTorch knows the least or the greatest length, it keeps an array without elements that is so long.
    shortest: Any = None
    longest: Any = None

    @property
    def parts(self) -> dict[str, Any]:
        """The dense tensors, by the names of their fields."""
        return {name: part for name, part in vars(self).items() if name != "axis" and part is not None}

    def unbind(self) -> list[Any]:
        """The sequences of a run's result."""
        ends = self.offsets[1:] if self.lengths is None else self.offsets[:-1] + self.lengths
        before = [slice(None)] * (self.axis - 1)
        return [self.values[(*before, slice(start, end))] for start, end in zip(self.offsets, ends)]
