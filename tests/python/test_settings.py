import enum
import pickle
from contextlib import nullcontext
from fractions import Fraction

import pytest

from recoup.errors import ArgumentError, BudgetError, RecoupError
from recoup.settings import Budget, Settings, format_bytes, parse_budget

GIB = 2**30


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(t, Budget("total", 22 * GIB)) for t in ("22GiB", "22 gib", "22G", " 22Gi ", 22 * GIB)],
        ("22 GB", Budget("total", 22 * 10**9)),
        ("22.5GB", Budget("total", 22_500_000_000)),
        ("\N{FULLWIDTH DIGIT TWO}\N{NO-BREAK SPACE}GiB\r", Budget("total", 2 * GIB)),
        ("4096B", Budget("total", 4096)),
        ("+2GiB", Budget("extra", 2 * GIB)),
        ("+ .5 MiB", Budget("extra", 2**19)),
        ("90 %", Budget("share", share=0.9)),
        ("100%", Budget("share", share=1.0)),
        ("Auto", Budget("auto")),
        (" MIN", Budget("min")),
        (Budget("extra", 7), Budget("extra", 7)),
    ],
)
def test_budget_is_read_as_people_type_it(typed, meant):
    assert parse_budget(typed) == meant


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"budget": "22"}, r"did you mean 22GiB\?"),
        ({"budget": "+2"}, r"did you mean \+2GiB\?"),
        ({"budget": "24000"}, r"did you mean 24000MiB\?"),
        ({"budget": "-2GiB"}, "negative"),
        ({"budget": -1}, "negative"),
        ({"budget": 0.9}, "ambiguous"),
        ({"budget": True}, "not understood"),
        ({"budget": None}, "not understood"),
        ({"budget": "22,5GB"}, "decimals or thousands"),
        ({"p": "0,5"}, "decimals or thousands"),
        ({"budget": "0.9"}, r"did you mean 90%\?"),
        ({"budget": "\N{MINUS SIGN}2GiB"}, "negative"),
        ({"n_layer": True}, "whole number"),
        ({"budget": "22 gigs"}, "unknown unit 'gigs'"),
        ({"budget": "110%"}, "at most 100%"),
        ({"budget": "+10%"}, "without a sign"),
        ({"budget": "99999999TiB"}, "too large"),
        ({"p": "1/0"}, "divides by zero"),
        ({"p": 2}, "between 0 and 1"),
        ({"p": "-1/3"}, "between 0 and 1"),
        ({"p": float("nan")}, "between 0 and 1"),
        ({"p": True}, "not a share"),
        ({"p": "1 - 1"}, "not a share"),
        ({"n_layer": 0}, "at least 1"),
        ({"n_layer": 1.5}, "whole number"),
        ({"policy": "ful"}, "did you mean 'full'.*block_skip"),
        ({"verify": True}, "sometimes, always, never"),
        ({"offload": "/mnt/scratch"}, "offload_dir="),
        ({"policy": "offload", "offload": False}, "nowhere to offload"),
        ({"host_budget": "50%"}, "host_budget.*relative"),
        ({"disk_budget": "100"}, "disk_budget.*did you mean 100GiB"),
        ({"contexts": [nullcontext()]}, "functions that return a context manager"),
        ({"offload_dir": ""}, "path of a folder"),
        ({"offload_dir": __file__}, "not a folder"),
        ({"offload_dir": __file__ + ".missing"}, "does not exist"),
    ],
)
def test_refusal_names_its_cause(arguments, cause):
    with pytest.raises(ArgumentError, match=cause):
        Settings.parse(**arguments)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" 1 / 3 ", 1 / 3),
        (Fraction(2, 3), 2 / 3),
        ("50%", 0.5),
        ("\N{VULGAR FRACTION ONE THIRD}", 1 / 3),
        ("0.1", 0.1),
        ("1e-1", 0.1),
        (0, 0),
    ],
)
def test_p_is_read_as_people_type_it(typed, meant):
    assert Settings.parse(p=typed).p == meant


@pytest.mark.parametrize("typed", [2, 2.0, " 2 ", "2.0"])
def test_n_layer_is_read_as_configuration_files_give_it(typed):
    assert Settings.parse(n_layer=typed).n_layer == 2


def test_policy_may_be_spelled_loosely_or_be_an_enum():
    Named = enum.Enum("Named", {"SKIP": "block_skip"})
    Numbered = enum.Enum("Numbered", ["BLOCK_SKIP"])
    for typed in ("Block-Skip", " block skip ", Named.SKIP, Numbered.BLOCK_SKIP):
        assert Settings.parse(policy=typed).policy == "block_skip"


def test_defaults_leave_the_disk_off_and_capacities_automatic():
    assert Settings.parse() == Settings(
        "auto",
        Budget("auto"),
        1.0,
        1,
        True,
        None,
        None,
        None,
        (),
        "sometimes",
        "auto",
        "auto",
        None,
    )


def test_offload_folder_does_not_follow_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path)
    assert Settings.parse(offload_dir="scratch").offload_dir == str(tmp_path / "scratch")


@pytest.mark.parametrize(
    ("count", "text"),
    [
        (0, "0 B"),
        (1536, "1.5 KiB"),
        (GIB - 1, "1.0 GiB"),
        (18.3 * GIB, "18.3 GiB"),
        (2**41, "2.0 TiB"),
    ],
)
def test_sizes_are_shown_in_the_largest_unit(count, text):
    assert format_bytes(count) == text


def test_budget_error_crosses_processes_with_its_floor():
    error = pickle.loads(pickle.dumps(BudgetError("too small", 123)))
    assert (type(error), str(error), error.floor_bytes) == (BudgetError, "too small", 123)


def test_argument_errors_are_value_errors():
    assert issubclass(ArgumentError, ValueError)
    assert issubclass(ArgumentError, RecoupError)
