"""Writes api.md from the docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import wr_jax as wr
from wr_jax import analysis, plots, search
from wr_jax.experiments import predict, train

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

`python docs/build_api.py` makes this page from the docstrings, which `help()` shows too. The examples assume
`import jax`, `import jax.numpy as jnp` and `import optax`, and the names of their own module.
"""
MODULES = {
    wr: [name for name in wr.__all__ if name != "methods"],
    wr.methods: wr.methods.__all__,
    search: search.__all__,
    analysis: analysis.__all__,
    plots: [name for name in vars(plots) if name.startswith("plot_")],
    train: ["load_model"],
    predict: ["load_images"],
}


def signature(function):
    """As in the source, without the types."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"{function.__name__}({re.sub(r'^self,? ?', '', ast.unparse(arguments))})"


def markdown(docstring):
    text, *sections = re.split(r"^(Args|Attributes|Returns|Raises|Examples|References):\n", docstring, flags=re.M)
    yield text.strip()
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(body).strip()
        if title == "Examples":
            yield f"```pycon\n{body}\n```"
        elif title in ("Args", "Attributes", "Raises"):
            yield re.sub(r"^(\S[^:\n]*):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.M)
        else:
            yield f"**{title}:** {body}"


def entry(name, value):
    yield f"### `{name}`"
    if inspect.isfunction(inspect.unwrap(value)):
        yield f"```text\n{textwrap.fill(signature(value), 110, subsequent_indent='    ')}\n```"
    yield from markdown(inspect.getdoc(value))
    members = []
    for label, member in vars(value).items() if inspect.isclass(value) else ():
        if not label.startswith("_") and isinstance(member, property) and member.__doc__:
            members.append(f"- `{label}`: {member.__doc__.splitlines()[0]}")
        elif not label.startswith("_") and inspect.isfunction(member) and member.__doc__:
            members.append(f"- `{signature(member)}`: {member.__doc__.splitlines()[0]}")
    yield from ["\n".join(members)] if members else ()


def page():
    parts = [HEAD.strip()]
    for module, names in MODULES.items():
        # Type aliases and constants have no docstring of their own.
        values = {name: getattr(module, name) for name in sorted(names, key=lambda name: (name[0].isupper(), name))}
        ours = {name: x for name, x in values.items() if getattr(x, "__module__", "").startswith("wr_jax")}
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in ours)
        parts += [f"## `{module.__name__}`", *([module.__doc__.splitlines()[0], links] if len(ours) > 1 else ())]
        if others := [f"`{name}`" for name in values if name not in ours]:
            parts.append(f"The signatures also use {' and '.join(others)}.")
        parts += [part for name, value in ours.items() for part in entry(name, value)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
