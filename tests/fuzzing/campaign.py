"""Runs cases in supervised children, and sums up how they ended."""

import contextlib
import re
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from random import Random

from fuzzing.calls import CallsCase, run_calls
from fuzzing.child import Child, Died, Hung, Raised
from fuzzing.judge import Judge
from fuzzing.models import draw_model_case
from fuzzing.outcomes import Outcome, Verdict, of_traceback

#: CPU seconds for a case, most of which are for compiling its shaders.
SECONDS = 20
KERNELS = ("software", "hardware")


def kind_of(index):
    return "calls" if index // 2 % 4 == 3 else "models"


def draw(seed, index):
    """A case is a pure function of these two."""
    random, kernels = Random(f"{seed} {index}"), KERNELS[index % 2]
    if kind_of(index) == "calls":
        return CallsCase(random.getrandbits(64), kernels)
    return draw_model_case(random, kernels)


class Job:
    """A child for each set of kernels, and one for the oracles."""

    def __init__(self, seconds=SECONDS):
        self.judge = Judge(seconds)
        self.subjects = {kernels: Child(interrupts=True) for kernels in KERNELS}

    def run(self, case):
        subject = self.subjects[case.kernels]
        try:
            if isinstance(case, CallsCase):
                checks = subject.call(self.judge.seconds, run_calls, case)
                return Verdict(Outcome.RIGHT if checks else Outcome.UNCHECKED, "NumPy")
            return self.judge.verdict(case, subject)
        except Raised as error:
            return of_traceback(str(error))
        except (Hung, Died) as error:
            subject.close()
            places = re.findall(r'wgpu_runtime/([\w/]+\.py)", line \d+,? in (\S+)', str(error))
            is_dump = str(error).startswith("exit status")  # It lists the innermost call first.
            kind = ":".join(places[0 if is_dump else -1]) if places else ""
            return Verdict(
                Outcome.HANG if isinstance(error, Hung) else Outcome.ABORT, kind, str(error)
            )

    def close(self):
        self.judge.close()
        for subject in self.subjects.values():
            subject.close()


class Report:
    def __init__(self):
        self.verdicts = {}
        self.oracle_crashes = Counter()

    @property
    def failures(self):
        return {index: x for index, x in sorted(self.verdicts.items()) if x.outcome.is_failure}

    @property
    def checked_share(self):
        outcomes = [verdict.outcome for verdict in self.verdicts.values()]
        return outcomes.count(Outcome.RIGHT) / len(outcomes)

    def summary(self, with_kinds=()):
        """Counts by outcome. Failures and `with_kinds` also get each kind, with its first cases."""
        groups = defaultdict(lambda: defaultdict(list))
        for index, verdict in sorted(self.verdicts.items()):
            groups[verdict.outcome][verdict.kind].append(index)
        lines = []
        for outcome in Outcome:
            count = sum(map(len, groups[outcome].values()))
            lines.append(f"{count:7,} {count / len(self.verdicts):6.1%}  {outcome.value}")
            if outcome.is_failure or outcome in with_kinds:
                kinds = sorted(groups[outcome].items(), key=lambda pair: -len(pair[1]))
                lines += [f"{len(cases):16}  {kind} {cases[:4]}" for kind, cases in kinds]
        lines.append(f"The oracles crashed {self.oracle_crashes.total()} times, not counted above.")
        return "\n".join(lines)


def run_cases(seed, indices, jobs=1, seconds=SECONDS, on_verdict=lambda index, verdict: None):
    """With an even number of jobs, each has one set of kernels, and compiles half as much."""
    report, lock, stop = Report(), threading.Lock(), threading.Event()

    def work(number):
        with contextlib.closing(Job(seconds)) as job:
            for index in indices:
                if index % jobs == number and not stop.is_set():
                    with lock:  # The first draw builds the corpus.
                        case = draw(seed, index)
                    verdict = job.run(case)
                    with lock:
                        on_verdict(index, verdict)
                        keeps_detail = verdict.outcome.is_failure
                        report.verdicts[index] = (
                            verdict if keeps_detail else verdict._replace(detail="")
                        )
            with lock:
                report.oracle_crashes += job.judge.oracle_crashes

    with ThreadPoolExecutor(jobs) as pool:
        try:
            list(pool.map(work, range(jobs)))
        finally:
            stop.set()
    return report
