"""Runs the public data-apis/array-api-tests suite on this package, and counts its results.

Clone it with its submodule outside this repository, and install its requirements.txt. Further
arguments go to pytest, such as `-k fft`. No test is skipped or excused on our account.
"""

import argparse
import collections
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from timing import print_table

OUTCOMES = ("passed", "failed", "skipped")


def outcome_of(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a checkout of the suite")
    parser.add_argument("--max-examples", default="100", help="for each test; the suite's default")
    options, rest = parser.parse_known_args()
    if not (options.folder / "array-api" / "spec").is_dir():
        parser.error(f"{options.folder} is no checkout of array-api-tests with its submodule.")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        # A shader is compiled at its first use, which would miss Hypothesis's deadline.
        command = [sys.executable, "-m", "pytest", "array_api_tests", "-q", "--disable-deadline"]
        command += ["--derandomize", f"--max-examples={options.max_examples}"]
        environment = {**os.environ, "ARRAY_API_TESTS_MODULE": "wgpu_runtime"}
        subprocess.run(
            [*command, f"--junitxml={report}", *rest], cwd=options.folder, env=environment
        )
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    if not cases:
        raise SystemExit("The suite ran no test.")
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for case in cases:
        file = next(x for x in case.get("classname", "").split(".")[1:] or ["not collected"])
        counts[file][outcome_of(case)] += 1
    total = counts["all"] = sum(counts.values(), collections.Counter())
    print_table(["File", *OUTCOMES], ([x, *(n[y] for y in OUTCOMES)] for x, n in counts.items()))
    print(f"\n{total['passed'] / len(cases):.1%} of {len(cases):,} tests pass.")


if __name__ == "__main__":
    main()
