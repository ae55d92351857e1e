"""Run the pages' code, and store what it prints and draws. Run from the repository's root: python -m docs.run_pages"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

import jax

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A block of Python, and the block of text that follows it directly if the page shows its output.
BLOCK = re.compile(r"^(?P<block>```python\n(?P<code>.*?)^```\n)(?P<output>\n```text\n.*?^```\n)?", re.M | re.S)


def run(page):
    """Run a page's blocks in order, in the current folder. Return its text with the output that they gave."""
    names, x64 = {}, jax.config.jax_enable_x64

    def run_block(match):
        if "import nnx" in match["code"] and jax.__version__ == "0.12.2":  # There flax.nnx does not import.
            return match[0]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(match["code"], page.name, "exec"), names)
        return match["block"] + (f"\n```text\n{printed.getvalue().rstrip()}\n```\n" if match["output"] else "")

    try:
        return BLOCK.sub(run_block, page.read_text(encoding="utf-8"))
    finally:
        jax.config.update("jax_enable_x64", x64)


if __name__ == "__main__":
    for page in [Path(name).absolute() for name in sys.argv[1:]] or PAGES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            page.write_text(run(page), encoding="utf-8")
            for picture in Path().glob("*.png"):
                shutil.copy(picture, ROOT / "docs")
