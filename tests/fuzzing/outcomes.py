"""How a case can end."""

import enum
import re
from typing import NamedTuple


class Outcome(enum.Enum):
    """From the best to the worst. A case with several runs has the last of their outcomes."""

    REFUSED = "refused, as by an oracle"
    RIGHT = "right, by an oracle"
    TOO_LARGE = "endless or too large, and stopped"
    UNCHECKED = "a result that no oracle can compute"
    EXCUSED = "differs, by a named rule"
    STRICT = "refused, though the oracles run it"
    LENIENT = "a result for what the oracles refuse"
    WRONG = "WRONG RESULT"
    STRAY = "STRAY EXCEPTION"
    HANG = "HANG"
    ABORT = "ABORT"

    @property
    def rank(self):
        return list(Outcome).index(self)

    @property
    def is_failure(self):
        return self.rank >= Outcome.WRONG.rank


class Verdict(NamedTuple):
    outcome: Outcome
    #: One line, which cases with the same cause share.
    kind: str = ""
    detail: str = ""


class WrongResult(Exception):
    """Raised in the child, by a check that needs no other process."""


def of_traceback(text):
    """The exception's type and the runtime's innermost line, from the first of a chain."""
    first = re.split(r"\n\nThe above exception was the direct cause", text)[0]
    error = (re.findall(r"^([A-Za-z_][\w.]*)(?::|$)", first, re.MULTILINE) or ["?"])[-1]
    if wrong := re.search(r"\.WrongResult: (.*)", text):
        return Verdict(Outcome.WRONG, gist(wrong[1].split(": array")[0]), text)
    places = re.findall(r'wgpu_runtime/([\w/]+\.py)", line \d+, in (\S+)', first)
    place = ":".join(places[-1]) if places else "the fuzzer"
    return Verdict(Outcome.STRAY, f"{error} in {place}", text)


def gist(message):
    """A message without its names and numbers."""
    message = re.sub(r", with inputs .*?\]:", ":", " ".join(message.split()))
    return re.sub(r"'[^']*'|-?\d+", "#", message)[:150]
