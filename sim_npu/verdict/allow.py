"""Known findings that a run accepts."""

import os
import re
import sys
from fnmatch import fnmatchcase
from glob import escape
from pathlib import PurePath
from typing import NamedTuple

from sim_npu.verdict.finding import Finding

ANY_UNSUPPORTED = "unsupported"
CALL = re.compile(r"(?=.*[_A-Z]|(\w+\.){2}|(acl|aten|libdevice|os|tl|torch)\.)[\w.]+")
"""What the name of a call is like. Any may be missing, so there is no list of them."""


class Allowance(NamedTuple):
    rule: str
    glob: str
    """Empty for everywhere."""
    folder: str
    """Where it was given, which a relative glob may start from."""

    def covers(self, finding: Finding) -> bool:
        return self._names(finding) and (not self.glob or self._holds(finding.file))

    def _names(self, finding: Finding) -> bool:
        """A call may be named with or without its package."""
        if finding.severity != "unsupported":
            return self.rule == finding.rule
        short, long = sorted((f".{self.rule}", f".{finding.rule}"), key=len)
        return self.rule == ANY_UNSUPPORTED or long.endswith(short)

    def _holds(self, file: str | None) -> bool:
        if file is None:
            return False
        path, glob = os.path.abspath(file), os.path.normpath(self.glob)
        starts = (os.path.abspath(each) for each in (self.folder, *sys.path))
        whole = [os.path.normpath(os.path.join(escape(start), glob)) for start in starts]
        whole += [each.replace("/**/", "/") for each in whole]
        whole += [f"{each}/*" for each in whole]
        if glob != "." and (PurePath(path).match(glob) or fnmatchcase(path, glob)):
            return True
        return any(fnmatchcase(path, each) for each in whole)
