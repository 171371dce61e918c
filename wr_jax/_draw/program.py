"""Users' functions, traced into values that `jit` can take as arguments.

A cache keyed on a function goes stale when the function reads something that has changed since, and keeps all that
it refers to alive. So we trace the function on each call, and key the compilation on what it computes.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import Jaxpr, Literal
from jax.interpreters.partial_eval import dce_jaxpr


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Code:
    """A jaxpr that equals any other that computes the same. `reads` says which arguments it needs."""

    jaxpr: Any = dataclasses.field(compare=False)
    structure: Hashable
    reads: tuple[bool, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A function from arrays to a list of arrays. `consts` are the arrays and tracers that it closed over."""

    code: Code
    consts: list[Any]

    def __call__(self, *args: Any) -> list[Any]:
        inputs = itertools.compress(args, self.code.reads)
        return [jnp.asarray(x) for x in eval_jaxpr(self.code.jaxpr, (), *self.consts, *inputs)]

    def contents(self) -> Hashable:
        """Its code, and the values of those constants that have any yet."""
        return self.code, *[_digest(x) for x in self.consts if not isinstance(x, Tracer)]


def trace(fn: Callable[..., list[Any]], *args: Any) -> Program:
    """`fn` as it is now, without the work that its results do not need."""
    jaxpr = jax.make_jaxpr(lambda *args: fn(*args))(*args)  # A new function, whose trace JAX has not cached.
    inputs, names = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info._replace(arg_names=None)
    pruned, used = dce_jaxpr(
        Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names), [True] * len(jaxpr.outvars)
    )
    code = Code(pruned, _structure(pruned), tuple(used[len(jaxpr.consts) :]))
    return Program(code, list(itertools.compress(jaxpr.consts, used)))


def _digest(array: Any) -> Hashable:
    """A constant's values, in a form that can be compared."""
    is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return hashlib.blake2b(np.asarray(jax.random.key_data(array) if is_key else array).tobytes()).digest()


def _structure(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_structure, value))
    if not hasattr(value, "eqns"):
        return value
    numbers = {}

    def name(x: Any) -> Hashable:
        return x.aval, _digest(x.val) if type(x) is Literal else numbers.setdefault(x, len(numbers))

    parts: list[Hashable] = [*map(_digest, value.consts), *map(name, [*value.constvars, *value.invars])]
    for equation in value.eqns:
        # A custom derivative is a new closure in each trace, and has no part in the values.
        params = equation.params["call_jaxpr"] if "call_jaxpr" in equation.params else tuple(equation.params.items())
        parts.append((equation.primitive, _structure(params), *map(name, [*equation.invars, *equation.outvars])))
    return *parts, *map(name, value.outvars)
