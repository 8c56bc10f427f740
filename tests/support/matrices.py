"""Keeps wide matrices of cases from slowing `make test` down."""

import pytest


def sampled(cases, every, spread=False):
    """`make test` runs the first of each `every` cases, and `make test-full` runs them all.

    With `spread`, each case holds the values of several arguments.
    """
    rows = cases if spread else [[case] for case in cases]
    return [pytest.param(*row, marks=[pytest.mark.full] * bool(n % every)) for n, row in enumerate(rows)]
