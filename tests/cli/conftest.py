import json
from typing import NamedTuple

import pytest

from sim_npu.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Calls `sim-npu` in this process, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def call(*argv):
        capfd.readouterr()
        return Outcome(main(list(map(str, argv))), *capfd.readouterr())

    return call
