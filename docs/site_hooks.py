"""MkDocs hooks. The site has the repository's layout, so a link that works in the Markdown works in the site."""

import html
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    """The pages and pictures, and a page for each notebook, and for each program that a page links to."""
    site = Files(file for file in files if file.src_dir != config.docs_dir)  # The theme's files.

    def add(name, **source):
        site.append(File.generated(config, name, **source))

    def paths(*patterns):
        return [(path.relative_to(ROOT).as_posix(), path) for pattern in patterns for path in ROOT.glob(pattern)]

    for name, path in paths("README.md", "CHANGELOG.md", "docs/*.md", "docs/*.png", "docs/*.css"):
        add(name, abs_src_path=str(path))
    text = "".join(path.read_text(encoding="utf-8") for _, path in paths("*.md", "docs/*.md"))
    for name, path in paths(*set(re.findall(r"\]\((?:\.\./)?([\w/]+\.py)\)", text))):
        add(f"{name}.md", content=f"# {name}\n\n```python\n{path.read_text(encoding='utf-8')}```\n")
    for name, path in paths("notebooks/*.ipynb"):
        text, resources = MarkdownExporter().from_filename(str(path), {"unique_key": path.stem})
        add(f"{name}.md", content=text)
        for picture, content in resources["outputs"].items():
            add(f"notebooks/{picture}", content=content)
    return site


def on_page_markdown(markdown, **_):
    """Point links to programs and notebooks at their pages."""
    return re.sub(r"(\]\([\w./]+\.(?:py|ipynb))\)", r"\1.md)", markdown)


def on_page_content(content, **_):
    """Turn formulas into MathML, which browsers draw with no script."""

    def mathml(match):
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return re.sub(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', mathml, content, flags=re.S)
