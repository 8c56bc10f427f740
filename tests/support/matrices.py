"""Keeps wide matrices of cases from slowing `make test` down."""

import pytest


def sampled(cases, every):
    """`make test` runs the first of each `every` cases, and `make test-full` runs them all."""
    return [pytest.param(case, marks=[pytest.mark.full] * bool(n % every)) for n, case in enumerate(cases)]
