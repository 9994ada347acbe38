"""Fuzzes the runtime with mutated models and random API calls. Exits with 1 if a case fails."""

import argparse
import json
import sys

import numpy as np


def main():
    # Here, because each child imports this file again and needs little of the rest.
    from fuzzing.campaign import SECONDS, draw, kind_of, run_cases
    from fuzzing.outcomes import Outcome

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the index of the first case")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=SECONDS, help="of CPU, for one case")
    parser.add_argument("--replay", type=int, nargs="+", metavar="INDEX", help="show these cases")
    parser.add_argument("--only", choices=["models", "calls"], help="skip the other cases")
    parser.add_argument("--kinds", action="store_true", help="list the kinds of every outcome")
    parser.add_argument("--log", type=argparse.FileType("w"), help="a JSON line for each case")
    options = parser.parse_args()

    np.set_printoptions(threshold=200, linewidth=200)

    def show(index, verdict):
        if options.log:
            line = [options.seed, index, verdict.outcome.name, verdict.kind, verdict.detail]
            print(json.dumps(line), file=options.log, flush=True)
        if options.replay:
            print(f"{index}: {draw(options.seed, index)}\n{verdict.detail}")
        if options.replay or verdict.outcome.is_failure:
            print(f"{index}: {verdict.outcome.value}: {verdict.kind}", flush=True)

    indices = options.replay or range(options.first, options.first + options.cases)
    indices = [index for index in indices if options.only in (None, kind_of(index))]
    report = run_cases(options.seed, indices, options.jobs, options.seconds, show)
    print(report.summary(Outcome if options.kinds else ()))
    if report.failures:
        sys.exit(f"To see a case: python tests/fuzz.py --seed {options.seed} --replay INDEX")


if __name__ == "__main__":
    main()
