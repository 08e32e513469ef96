"""All that is known of a call option follows from its one declaration."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pydecode
from tests.evaluate import runs
from tests.fresh_process import mostly_torch


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Give what a process sees that has declared `patience`: from 0, which is off, to 9."""
    pytest.importorskip("transformers")
    command = [sys.executable, "-m", "tests.inputs.made_up_option", tmp_path_factory.mktemp("run")]
    root = Path(__file__).parents[2]
    done = subprocess.run(
        command, cwd=root, env=runs.environment(), capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@mostly_torch
class TestANewOption:
    def test_reaches_its_use_checked_and_only_while_it_is_on(self, seen):
        assert seen["generate"] == seen["complete"] == {"patience": 3}
        assert type(seen["generate"]["patience"]) is int
        assert seen["off"] == {}

    def test_is_checked_by_each_entry_point(self, seen):
        assert seen["too high"] == seen["stand-in"] == "patience must be at most 9, got 10."
        assert "--patience: patience must be at most 9" in seen["bad flag"]

    def test_is_suggested(self, seen):
        assert "Did you mean 'patience'?" in seen["misspelt"]

    def test_has_a_flag(self, seen):
        assert re.search(r"--patience N +steps to wait", seen["help"])
        assert seen["flag"] == {"default": 2}

    def test_is_read_from_requests_config_files_and_rows(self, seen):
        assert seen["request"] == {"patience": 4}
        assert seen["file"] == {"slow": 7}
        assert seen["rows"] == {"a": {}, "b": {"patience": 5}}

    def test_can_be_swept_and_is_left_out_of_the_record_while_it_is_off(self, seen):
        assert seen["sweep"] == {"patience=0": "left out", "patience=1": 1}


@pytest.mark.parametrize(("typed", "meant"), [("num_beam", "num_beams"), ("logprob", "logprobs")])
def test_a_misspelt_keyword_is_compared_with_every_option(typed, meant):
    with pytest.raises(TypeError, match=f"Did you mean '{meant}'"):
        pydecode.generate(lambda rows: np.zeros((1, 4)), [[1]], max_new_tokens=1, **{typed: 2})
