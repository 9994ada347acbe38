"""Runs the notebooks headless: by default all, with the large ones that the tests leave out.

python benchmarks/notebooks.py [--save] [NOTEBOOK...]
"""

import argparse
import os
import tempfile
from pathlib import Path

import nbformat
from catalogue import MODELS_FOLDER
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
WIDGET = "application/vnd.jupyter.widget-view+json"


def keep_still_outputs(book: nbformat.NotebookNode) -> None:
    """Leave what shows without a kernel, as on GitHub."""
    book.metadata.pop("widgets", None)
    for cell in book.cells:
        cell.metadata.pop("execution", None)
        if cell.cell_type != "code":
            continue
        for output in cell.outputs:
            data = output.get("data", {})
            data.pop(WIDGET, None)
            if "image/jpeg" in data:
                data.pop("image/png", None)  # The same picture, at five times the size.
            if "text/html" in data:
                data.pop("text/plain", None)  # It may name a local path.
        cell.outputs = [
            output
            for output in cell.outputs
            if output.get("name") == "stdout" or any(output.get("data", {}).values())
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path)
    parser.add_argument("--save", action="store_true", help="write the outputs into the files")
    options = parser.parse_args()
    # The notebooks run in a temporary folder, so that they leave no files.
    os.environ["BENCHMARK_MODELS"] = str(MODELS_FOLDER.resolve())
    for path in options.notebooks or sorted(FOLDER.glob("*.ipynb")):
        book = nbformat.read(path, 4)
        with tempfile.TemporaryDirectory() as folder:
            resources = {"metadata": {"path": folder}}
            NotebookClient(book, timeout=3600, resources=resources, coalesce_streams=True).execute()
        if options.save:
            keep_still_outputs(book)
            nbformat.write(book, path)
        print(f"{path.name} ran")


if __name__ == "__main__":
    main()
