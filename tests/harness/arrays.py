"""A stand-in for CuPy: NumPy arrays behind a wall that, like CuPy's, refuses to mix them with host arrays."""

import numpy as np

operations = None
"""If a list, it gains the name of each call that would be a kernel or a copy on a GPU."""


def note(name):
    if operations is not None:
        operations.append(name)


def _count(name, result, *inputs):
    if operations is not None and name not in ("empty", "__len__"):
        sources = [getattr(item, "__self__", item) for item in inputs]
        views = isinstance(result, np.ndarray) and any(
            isinstance(s, np.ndarray) and np.shares_memory(result, s) for s in sources
        )
        if name.startswith("__i") or not views:
            note(name)


def _unwrapped(value, strict):
    if isinstance(value, ndarray):
        return value.host
    if isinstance(value, tuple | list):
        return type(value)(_unwrapped(item, strict) for item in value)
    if strict and isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("a NumPy array was mixed with device arrays")
    return value


def _wrapped(value):
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_wrapped, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _on_device(function, strict=True):
    def call(*args, **keywords):
        given = _unwrapped(args, strict)
        with np.errstate(all="ignore"):
            result = function(*given, **{k: _unwrapped(v, strict) for k, v in keywords.items()})
        _count(function.__name__, result, given[0] if given else getattr(function, "__self__", None), function)
        return _wrapped(result)

    return call


class ndarray:
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, host):
        self.host = host

    def __array__(self, *args, **keywords):
        raise TypeError("implicit conversion of a device array to NumPy")

    def __getattr__(self, name):
        if name.startswith("__") or name == "host":
            raise AttributeError(name)
        attribute = getattr(self.host, name)
        return _on_device(attribute) if callable(attribute) else _wrapped(attribute)

    def __getitem__(self, index):
        _count("getitem", result := self.host[_unwrapped(index, False)], self.host)
        return _wrapped(result)

    def __setitem__(self, index, value):
        note("setitem")
        self.host[_unwrapped(index, False)] = _unwrapped(value, True)

    def __iter__(self):
        return map(_wrapped, self.host)

    def __dlpack__(self, **keywords):
        return self.host.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return 2, 0


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]:
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        setattr(ndarray, _form, _on_device(getattr(np.ndarray, _form)))
for _name in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "len", "bool", "int", "float", "index"]:
    setattr(ndarray, f"__{_name}__", _on_device(getattr(np.ndarray, f"__{_name}__")))


class _Namespace:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        attribute = getattr(self._module, name)
        if name == "linalg":
            return _Namespace(attribute)
        if isinstance(attribute, type) or not callable(attribute):
            return attribute
        call = _on_device(attribute, strict=name not in ("asarray", "array"))
        # Other ufuncs' methods are missing from CuPy or, like maximum.at, round to float32.
        for method in ("at", "reduceat") if attribute is np.add else ():
            setattr(call, method, _on_device(getattr(attribute, method)))
        return call


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(_Namespace(np), name)


def from_dlpack(array):
    return array if isinstance(array, ndarray) else ndarray(np.from_dlpack(array))
