"""Write api.md from the docstrings. Run from the repository's root: python -m docs.make_api"""

import inspect
import re
import textwrap
from pathlib import Path

import alx

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "Training in one call": (alx, "fit Fit frontier Frontier"),
    "Stating a constraint": (alx, "at_most at_least equal_to between init DualState Measurement"),
    "Multipliers": (alx, "value_and_grad penalty observe read_gradients pressure constrained ConstrainedState"),
    "Methods": (alx.methods, "auto phr lagrangian multiplicative pid nu_pi rectified Method Feedback Reading"),
    "Fresh samples": (alx.methods, "network Samples"),
    "Rates": (alx.rates, " ".join(name for name in alx.rates.__all__ if name != "recall")),
    "Uncertainty": (alx, "mean interval pool"),
    "Projection": (alx, "projected project project_gradient Outcome ProjectionState"),
    "Results": (alx, "finish report Report Verdict metrics plot init_best keep_best Best"),
    "What `finish` did": (alx.diagnostics.reporting, "Restoration"),
    "Checkpoints": (alx, "migrate"),
}


def signature(name, function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([p for p in parameters if p.name != "self"]))
    return name + re.sub(r"GradientTransformation\w*\(.*?>\)", "optax.sgd(0.01)", text)


def markdown(docstring):
    """Turn the sections of a Google-style docstring into lists, paragraphs and code blocks."""

    def section(match):
        title, body = match[1], textwrap.dedent(match[2]).strip("\n")
        if title == "Example":
            return f"```pycon\n{body}\n```\n"
        if title == "References":
            return "**References:**\n\n" + re.sub(r"^(?=\S)", "- ", body, flags=re.M) + "\n"
        if title == "Returns":
            return f"**Returns:** {body}\n"
        return re.sub(r"^(\w+):", r"- `\1`:", body, flags=re.M).replace("\n    ", "\n  ") + "\n"

    docstring = re.sub(r"docs/(\w+\.md)", r"[\1](\1)", docstring)
    titles = "Args|Attributes|Returns|References|Example"
    return re.sub(rf"^({titles}):\n((?:    .*\n?)+)", section, docstring, flags=re.M).strip()


def entry(module, name):
    thing, full_name = getattr(module, name), f"{module.__name__}.{name}"
    parts = [f"### `{full_name}`"]
    if inspect.isfunction(thing):
        call = textwrap.fill(signature(full_name, thing), 110, subsequent_indent="    ")
        parts.append(f"```text\n{call}\n```")
    parts.append(markdown(inspect.getdoc(thing)))
    members = []
    for key, member in vars(thing).items() if inspect.isclass(thing) else ():
        if isinstance(member, property):
            members.append(f"- `{key}`: {member.__doc__}")
        elif inspect.isfunction(member) and member.__module__.startswith("alx") and not key.startswith(("_", "tree_")):
            members.append(f"- `{signature(key, member)}`: {member.__doc__}")
    return "\n\n".join([*parts, "\n".join(members)]).strip()


def render():
    parts = [
        "# API reference",
        "Made from the docstrings by `python -m docs.make_api`. The examples run as tests.",
    ]
    for title, (module, names) in SECTIONS.items():
        parts.append(f"## {title}")
        if module is alx.rates:
            parts.append(inspect.getdoc(module))
        parts += [entry(module, name) for name in names.split()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
