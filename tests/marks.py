"""Chooses which rows of a table of cases run in CI."""

import pytest


def rows(table, in_ci, any_torch=()):
    """The others run under `./dev test --full`. Those in `any_torch` run in CI, and with other PyTorch versions."""
    assert {*in_ci, *any_torch} <= set(table)
    marks = {**dict.fromkeys(in_ci, ()), **dict.fromkeys(any_torch, pytest.mark.any_torch)}
    return [pytest.param(name, marks=marks.get(name, pytest.mark.full)) for name in table]
