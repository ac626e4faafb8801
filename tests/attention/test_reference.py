"""The check that every attention test relies on must itself notice small faults."""

import math

import pytest

from support.cases import Backend, Case, gqa


@pytest.fixture
def case():
    return Case(Backend("cpu", "cpu"), gqa(), [3, 0, 2000])


def test_a_long_request_one_percent_off(case):
    out, lse = case.check()
    out[2] *= 1.01
    with pytest.raises(AssertionError, match="request 2"):
        case.expected().check(out, lse)


def test_one_key_missed_in_2000(case):
    case.lens[2] -= 1
    with pytest.raises(AssertionError):
        case.check()


@pytest.mark.parametrize(("row", "value"), [(0, math.nan), (1, 0.0), (1, math.inf), (2, 8.0)])
def test_a_wrong_lse(case, row, value):
    out, lse = case.check()
    lse[row] = value
    with pytest.raises(AssertionError, match="lse"):
        case.expected().check(out, lse)
