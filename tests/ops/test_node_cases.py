"""Every node case of the installed onnx, at its own tolerances, on the default device."""

import pytest
from node_cases import Outcome, all_cases, read_list, run_case, shares

LISTED = read_list()


@pytest.mark.parametrize("name", all_cases())
def test_node_case(name):
    outcome, expected = run_case(name), LISTED.get(name, Outcome("gpu"))
    # The list is of an adapter that has float64.
    if outcome.status != "host" or not outcome.reason.endswith("the device has no float64"):
        assert outcome.status == expected.status, (
            f"{outcome} is listed as {expected}. If that is right, run: python tests/node_cases.py"
        )


def test_the_list_meets_the_targets():
    assert LISTED.keys() <= all_cases().keys()
    on_gpu, with_fallback = shares(LISTED)
    assert on_gpu >= 0.85 and with_fallback >= 0.97
