"""Four tensor subclasses, each made of other tensors."""

import metatensor as mt


class Logged(mt.Wrapper):
    """Notes every operator that it meets."""

    def __init__(self, tensor, log):
        super().__init__(tensor.shape, tensor.dtype, tensor.device, tensor=tensor)
        self.note = log.append

    @classmethod
    def dispatch(cls, op, args, kwargs):
        for logged in [arg for arg in args if isinstance(arg, cls)][:1]:
            logged.note(op.name)
        return super().dispatch(op, args, kwargs)


class Diagonal(mt.Wrapper):
    """A square matrix that stores only its diagonal."""

    def __init__(self, entries):
        super().__init__(entries.shape * 2, entries.dtype, entries.device, entries=entries)

    def unwrap(self):
        return self.entries.diag()

    @classmethod
    def dispatch(cls, op, args, kwargs):
        if op.name == "mm" and all(isinstance(arg, cls) for arg in args):
            return cls(args[0].entries * args[1].entries)
        if op.name == "mm" and isinstance(args[0], cls):
            return args[0].entries[:, None] * args[1]
        return super().dispatch(op, args, kwargs)


class Sparse(mt.Wrapper):
    """A matrix in coordinate format."""

    def __init__(self, shape, rows, columns, values):
        super().__init__(shape, values.dtype, values.device, rows=rows, columns=columns, values=values)

    def unwrap(self):
        return self.values.new_zeros(self.shape).index_put_([self.rows, self.columns], self.values, True)

    @classmethod
    def dispatch(cls, op, args, kwargs):
        if op.name == "mm" and isinstance(args[0], cls) and args[0].shape[1] == args[1].shape[0]:
            sparse, dense = args
            products = sparse.values[:, None] * dense[sparse.columns]
            return products.new_zeros(sparse.shape[0], dense.shape[1]).index_add_(0, sparse.rows, products)
        return super().dispatch(op, args, kwargs)


class Quantised(mt.Wrapper):
    """int8 codes with one scale for each row."""

    def __init__(self, codes, scales):
        super().__init__(codes.shape, scales.dtype, codes.device, codes=codes, scales=scales)

    @classmethod
    def of(cls, tensor):
        scales = tensor.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 127
        return cls((tensor / scales).round().to("int8"), scales)

    def unwrap(self):
        return self.codes * self.scales
