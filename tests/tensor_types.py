"""Tensor subclasses and a container with a batch shape, in the styles that libraries use."""

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def plain(x):
    return x.content if isinstance(x, Wrapped) else Tensor.as_subclass(x, Tensor)


class Turns(Tensor):
    """Angles in whole turns. It has an override and a method, and no attributes."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (torch.cos, Tensor.cos):
            return (2 * torch.pi * plain(args[0])).cos()
        return super().__torch_function__(func, types, args, kwargs)

    def opposite(self):
        return self + 0.5


class Scaled(Tensor):
    """Its `exp` is multiplied by an attribute. Results get a copy of the whole `__dict__`."""

    def __new__(cls, data, scale):
        made = Tensor.as_subclass(data, cls)
        made.scale = scale
        return made

    def new_empty(self, *args):  # `deepcopy` asks for it
        return Scaled(plain(self).new_empty(*args), self.scale)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is Tensor.exp:
            return plain(args[0]).exp() * args[0].scale
        result = super().__torch_function__(func, types, args, kwargs)
        first = next(x for x in pytree.tree_leaves(args) if isinstance(x, cls))
        for y in pytree.tree_leaves(result):
            if isinstance(y, cls):
                y.__dict__.update(first.__dict__)
        return result


class Masked(Tensor):
    """It has a second tensor of its own shape, which is sliced and stacked along with it."""

    def __new__(cls, data, mask):
        made = Tensor.as_subclass(data, cls)
        made.mask = mask
        return made

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.stack:
            parts = [[get(x) for x in args[0]] for get in (plain, lambda x: x.mask)]
            return cls(*[torch.stack(part, *args[1:]) for part in parts])
        if func is Tensor.__getitem__:
            return cls(plain(args[0])[args[1]], args[0].mask[args[1]])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class Labelled(Tensor):
    """Each row has a Python value of its own."""

    def __new__(cls, data, labels):
        made = Tensor.as_subclass(data, cls)
        made.labels = labels
        return made

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is Tensor.__getitem__:
            return cls(plain(args[0])[args[1]], args[0].labels[args[1]])
        if func is torch.stack:
            return cls(torch.stack([*map(plain, args[0])]), [x.labels for x in args[0]])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class Wrapped(Tensor):
    """A wrapper whose operators all go to the tensor inside it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, content):
        made = Tensor._make_wrapper_subclass(
            cls, content.shape, strides=content.stride(), dtype=content.dtype
        )
        made.content = content
        return made

    def __repr__(self):
        return f"Wrapped({self.content})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = pytree.tree_map_only(cls, plain, (args, kwargs or {}))
        return pytree.tree_map_only(Tensor, cls, func(*args, **kwargs))


class Quantized(Tensor):
    """A frozen weight of integers. Its product rounds the other factor, and returns a tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    __slots__ = ("codes", "step")

    def __new__(cls, codes, step):
        made = Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.get_default_dtype())
        made.codes, made.step = codes, step
        return made

    def __repr__(self):
        return f"Quantized({self.codes}, {self.step})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.t.default, torch.ops.aten.detach.default):
            return cls(func(args[0].codes), args[0].step)
        assert func is torch.ops.aten.mv.default
        weight, x = args
        return (weight.codes * weight.step).to(x.dtype) @ ((8 * x).round() / 8)


class Table:
    """Named tensors that share their leading axes. Its pytree stores them, as TensorDict's does."""

    def __init__(self, batch_size, **columns):
        self.batch_size, self.columns = torch.Size(batch_size), columns

    shape = property(lambda self: self.batch_size)
    ndim = property(lambda self: len(self.batch_size))

    def _apply(self, function):
        shape = function(torch.empty(self.batch_size), ()).shape
        columns = {k: function(x, x.shape[self.ndim :]) for k, x in self.columns.items()}
        return Table(shape, **columns)

    def __getitem__(self, index):
        return self._apply(lambda x, rest: x[index])

    def unsqueeze(self, dim):
        return self._apply(lambda x, rest: x.unsqueeze(dim))

    def new_zeros(self, shape):
        return self._apply(lambda x, rest: x.new_zeros((*shape, *rest)))

    def expand(self, *shape):
        return self._apply(lambda x, rest: x.expand(*shape, *rest))

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func is torch.stack
        tables, *dim = args
        shape = torch.stack([torch.empty(t.batch_size) for t in tables], *dim).shape
        names = tables[0].columns
        return cls(shape, **{k: torch.stack([t.columns[k] for t in tables], *dim) for k in names})


pytree.register_pytree_node(
    Table,
    lambda table: (list(table.columns.values()), (table.batch_size, tuple(table.columns))),
    lambda values, context: Table(context[0], **dict(zip(context[1], values))),
)


def check_alike(got, want):
    """Values, classes, attributes and batch shapes must all agree."""
    if isinstance(want, Tensor):
        assert (type(got), got.shape) == (type(want), want.shape)
        check_alike(vars(got), vars(want))
        if not isinstance(want, Wrapped):
            torch.testing.assert_close(plain(got), plain(want))
    elif pytree.tree_is_leaf(want):
        assert got == want
    else:
        (ours, structure), (theirs, expected) = map(pytree.tree_flatten, (got, want))
        assert structure == expected
        for pair in zip(ours, theirs):
            check_alike(*pair)


def index_loop(fn, *batches, dim=0, out_dim=0):
    """Like `oracles.loop`, by indexing, and with a stack for each of several results."""
    before = (slice(None),) * dim
    rows = [
        fn(*[x[(*before, i) if dim else i] for x in batches]) for i in range(batches[0].shape[dim])
    ]
    if isinstance(rows[0], tuple):
        return tuple(torch.stack(column, out_dim) for column in zip(*rows))
    return torch.stack(rows, out_dim)
