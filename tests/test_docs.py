"""Run the examples in the manual and check its links. Run this file as a module to regenerate the figures."""

import contextlib
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot
from PIL import Image

ROOT = Path(__file__).parents[1]
IMAGE_DIRECTORY = ROOT / "docs" / "pictures"
LESSONS_PAGE = ROOT / "docs" / "lessons.md"
FLIGHTS_PAGE = ROOT / "docs" / "flights.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text("utf-8")]
PAGES_WITH_FIGURES = [LESSONS_PAGE, FLIGHTS_PAGE, ROOT / "docs" / "explanation.md"]
PAGES_WITH_ONE_NAMESPACE = [LESSONS_PAGE, FLIGHTS_PAGE]


def run_examples(page, output_directory):
    """Run each example of `page` in its own namespace, unless the page is one continuous program."""
    text = page.read_text("utf-8")
    shared_namespace = {}
    matplotlib.use("Agg")
    for example in re.finditer(r"```python\n(.*?)```", text, re.DOTALL):
        if "import onnxruntime" in example[1] and not find_spec("onnxruntime"):
            continue  # It has no build for Python 3.15.
        # Pad the source so that a traceback gives line numbers in the page.
        source = "\n" * text.count("\n", 0, example.start(1)) + example[1]
        try:
            with contextlib.chdir(output_directory):
                exec(
                    compile(source, page, "exec"),
                    shared_namespace if page in PAGES_WITH_ONE_NAMESPACE else {},
                )
        finally:
            pyplot.close("all")


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_produce_the_documented_output(page, tmp_path, capsys):
    run_examples(page, tmp_path)
    output = capsys.readouterr().out
    text = page.read_text("utf-8")
    for expected_output in re.findall(r"```text\n(.*?)```", text, re.DOTALL):
        assert expected_output in output
    if page in PAGES_WITH_FIGURES:
        image_paths = {page.parent / link for link in re.findall(r"!\[.*?\]\((.*?)\)", text)}
        assert image_paths == {IMAGE_DIRECTORY / path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file_name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file_name if file_name else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in {
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            }


def regenerate_figures():
    """Save the figures of the examples with a 128-color palette, which makes them a third of the size."""
    with tempfile.TemporaryDirectory() as directory:
        for page in PAGES_WITH_FIGURES:
            run_examples(page, directory)
        for path in Path(directory).iterdir():
            with Image.open(path) as image:
                quantized_image = image.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
            quantized_image.save(IMAGE_DIRECTORY / path.name, optimize=True)


if __name__ == "__main__":
    regenerate_figures()
