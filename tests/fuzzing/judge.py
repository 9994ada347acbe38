"""Runs a model case in the runtime and in the oracles, and gives its verdict.

Where results differ, each node is judged alone, on the operands that the runtime gave it. That
names the operator, and tells a fault from a rounding error that a later Floor or ArgMax magnified.
"""

import functools
from collections import Counter

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from fuzzing import oracles
from fuzzing.agreement import difference, mismatches, tolerance_of
from fuzzing.child import Child, Died, Hung, Interrupted, Raised
from fuzzing.disputes import Dispute, shapes_of
from fuzzing.excuses import excuse_for, nan_for_inf
from fuzzing.oracles import NoAnswer
from fuzzing.outcomes import Outcome, Verdict, gist
from fuzzing.subject import Refusal, run_model
from wgpu_runtime.graph.nodes import nested_nodes

_ORACLE_SECONDS = 2
#: A Loop may be endless by its own terms, so it first gets only this long.
_LOOP_SECONDS = 2
_HALF_TOLERANCE = 1e-2
_NARROWED = 1e-5
_RANDOM = ("Bernoulli", "Multinomial", "Random")


class Judge:
    def __init__(self, seconds):
        self.seconds = seconds
        self.oracle_crashes = Counter()
        self._oracle = Child(interrupts=False)

    def close(self):
        self._oracle.close()

    def verdict(self, case, subject):
        """Lets the subject's Died, Hung and Raised through."""
        expected = [self._ask(oracles.runtime, case.model, feed) for feed in case.feeds]
        is_known = not any(isinstance(answer, NoAnswer) for answer in expected)
        may_be_endless = b"Loop" in case.model and not is_known
        try:
            seconds = _LOOP_SECONDS if may_be_endless else self.seconds
            answers = subject.call(seconds, run_model, case)
        except Interrupted:
            if may_be_endless or any(_why(answer) == "too large" for answer in expected):
                return Verdict(Outcome.TOO_LARGE, "it came back at Ctrl-C")
            raise
        verdicts = [
            self._judged(case._replace(feeds=[feed]), subject, ours, theirs)
            for feed, ours, theirs in zip(case.feeds, answers, expected, strict=True)
        ]
        return max(verdicts, key=lambda verdict: verdict.outcome.rank)

    def _ask(self, oracle, model, feed):
        try:
            return self._oracle.call(_ORACLE_SECONDS, oracle, model, feed)
        except Hung:
            return NoAnswer("too large", "it ran out of time")
        except (Died, Raised) as error:
            self.oracle_crashes[oracle.__name__] += 1
            return NoAnswer("crash", str(error))

    def _judged(self, case, subject, ours, theirs):
        feed, first = case.feeds[0], _why(theirs)
        if first == "too large":
            is_refused = isinstance(ours, Refusal)
            return Verdict(Outcome.TOO_LARGE if is_refused else Outcome.UNCHECKED, "too large")
        if isinstance(ours, Refusal):
            if ours.kind == "DeviceError":
                return Verdict(Outcome.STRAY, gist(ours.message), ours.message)
            is_strict = not first and not _why(self._ask(oracles.reference, case.model, feed))
            outcome = Outcome.STRICT if is_strict else Outcome.REFUSED
            return Verdict(outcome, gist(ours.message) if is_strict else ours.kind, ours.message)
        tolerance = tolerance_of(feed.values())
        if case.options["precision"] == "float16":
            tolerance = max(tolerance, _HALF_TOLERANCE)
        if first:
            refusal, theirs = theirs, self._ask(oracles.reference, case.model, feed)
            if _why(theirs) or (first == "invalid" and difference(ours, theirs, tolerance)):
                outcome = Outcome.LENIENT if first == "invalid" else Outcome.UNCHECKED
                kind = gist(refusal.message.split("Status Message:")[-1])
                return Verdict(outcome, kind, f"{refusal.message}\n{theirs}\nours: {ours}")
        if not difference(ours, theirs, tolerance):
            return Verdict(Outcome.RIGHT, "onnx.reference" if first else "ONNX Runtime")
        return self._by_node(case, subject, ours, theirs, tolerance)

    def _by_node(self, case, subject, ours, theirs, tolerance):
        detail = f"ours: {ours}\ntheirs: {theirs}"
        try:
            proto = onnx.ModelProto.FromString(case.model)
        except DecodeError:
            return Verdict(Outcome.WRONG, "a model that does not parse", detail)
        graph = proto.graph
        names = [name for node in graph.node for name in node.output if name]
        names += [tensor.name for tensor in graph.initializer]
        options = {**case.options, "takeover_weights": False, "host_fallback": True}
        (inner,) = subject.call(self.seconds, run_model, case._replace(options=options), names)
        if isinstance(inner, Refusal):
            return Verdict(Outcome.WRONG, "no inner values", f"{detail}\n{inner.message}")
        values = {**case.feeds[0], **dict(zip(dict.fromkeys(names), inner, strict=True))}
        verdicts = [self._node(proto, node, values, tolerance) for node in graph.node]
        if found := [verdict for verdict in verdicts if verdict]:
            return max(found, key=lambda verdict: verdict.outcome.rank)
        if not difference(ours, [values[output.name] for output in graph.output], tolerance):
            return Verdict(Outcome.EXCUSED, "each node is right, and rounding errors grow", detail)
        return self._of_fusion(case, graph, values, ours, theirs, tolerance, detail)

    def _of_fusion(self, case, graph, values, ours, theirs, tolerance, detail):
        """Each node is right when its result is asked for, and the whole is not."""
        floats = {name: x for name, x in values.items() if tolerance_of([x])}
        wrong = {
            index
            for index, pair in enumerate(zip(ours, theirs, strict=True))
            if difference(*pair, tolerance)
        }

        def follow_from(names):
            is_alike = shapes_of(ours) == shapes_of(theirs)
            return is_alike and {graph.output[i].name for i in wrong} <= _downstream(graph, names)

        def beyond(limit):
            return {name for name, x in floats.items() if (np.abs(x.astype(float)) > limit).any()}

        if follow_from(_drawn(graph, values)):
            return Verdict(Outcome.EXCUSED, "Random numbers differ between runs.", detail)
        if case.options["precision"] == "float16" and follow_from(beyond(65504)):
            rule = 'With precision="float16", a value beyond 65,504 is infinite.'
            return Verdict(Outcome.EXCUSED, rule, detail)
        if follow_from(beyond(np.finfo(float).max)) and not difference(
            nan_for_inf(ours), nan_for_inf(theirs), tolerance
        ):
            rule = "Regrouping a sum with an infinite term turns infinity into NaN, or back."
            return Verdict(Outcome.EXCUSED, rule, detail)
        step = max(tolerance, tolerance_of(floats.values())) / 8
        generator = np.random.default_rng(0)
        for _ in range(6):
            nudged = {
                name: np.asarray(x * generator.uniform(1 - step, 1 + step, x.shape), x.dtype)
                if tolerance_of([x])
                else x
                for name, x in case.feeds[0].items()
            }
            moved = self._ask(oracles.runtime, case.model, nudged)
            if _why(moved) == "gap":
                moved = self._ask(oracles.reference, case.model, nudged)
            if not _why(moved):
                wrong = {
                    i for i in wrong if _gap(ours[i], theirs[i]) > 4 * _gap(moved[i], theirs[i])
                }
            if not wrong:
                rule = "the oracle's result moves as much when its inputs are rounded"
                return Verdict(Outcome.EXCUSED, rule, detail)
        return Verdict(Outcome.WRONG, "each node is right alone, and the whole is not", detail)

    def _node(self, proto, node, values, tolerance):
        """None if ONNX Runtime, or failing that the reference, agrees with it."""
        read = {name for inner in nested_nodes(node) for name in inner.input}
        read |= {x.name for attribute in node.attribute for x in attribute.g.output}
        feed = {name: values[name] for name in sorted(read & values.keys() - {*node.output})}
        ours = [values[name] for name in node.output if name]
        tolerance = max(tolerance, tolerance_of(feed.values()))
        model = _alone(proto, node, feed)
        theirs = first = self._ask(oracles.runtime, model, feed)
        if not _why(first) and not difference(ours, first, tolerance):
            return None
        second = self._ask(oracles.reference, model, feed)
        reference_agrees = not _why(second) and not difference(ours, second, tolerance)
        if reference_agrees and _why(first):
            return None
        wide = {name: _widened(x) for name, x in feed.items()}
        third = self._ask(oracles.runtime, _alone(proto, node, wide, newest=28), wide)
        if not _why(third):
            with np.errstate(all="ignore"):
                third = [
                    x.astype(y.dtype) if isinstance(x, np.ndarray) else x
                    for x, y in zip(third, ours, strict=True)
                ]
            # It ran in float32, which may only settle a gross dispute with the reference.
            is_gross = _why(first) and (_why(second) or difference(ours, second, _NARROWED))
            if not difference(ours, third, max(tolerance, _NARROWED) if is_gross else tolerance):
                return Verdict(Outcome.EXCUSED, "ONNX Runtime agrees, given float32 or int32")
        if _why(first):
            theirs = second if _why(third) else third
        if _why(theirs) or _why(first) == "invalid":
            return Verdict(Outcome.UNCHECKED, f"{node.op_type} alone", f"{first}\n{second}")
        operands = [values.get(name) for name in node.input]
        opset = next((x.version for x in proto.opset_import if x.domain == node.domain), 0)
        oracle = oracles.reference if theirs is second else oracles.runtime
        ask = functools.partial(self._ask_again, oracle, proto, node, theirs is third)
        dispute = Dispute(
            node,
            opset,
            operands,
            ours,
            theirs,
            tolerance,
            theirs is second,
            reference_agrees,
            ask,
        )
        detail = (
            f"{helper.printable_node(node)} at opset {opset}\noperands: {operands}\n"
            f"ours: {ours}\nONNX Runtime: {first}\nreference: {second}"
        )
        if rule := excuse_for(dispute):
            return Verdict(Outcome.EXCUSED, rule, detail)
        how = difference(ours, theirs, tolerance)
        return Verdict(Outcome.WRONG, f"{node.op_type}: {how}", detail)

    def _ask_again(self, oracle, proto, node, widens, operands, **changes):
        """`node` on other operands. An attribute that is changed to None is left out."""
        names = ["" if x is None else f"operand {index}" for index, x in enumerate(operands)]
        other = helper.make_node(node.op_type, names, node.output, domain=node.domain, **changes)
        other.attribute.extend(x for x in node.attribute if x.name not in changes)
        feed = {
            name: _widened(x) if widens else x
            for name, x in zip(names, operands, strict=True)
            if name
        }
        model = _alone(proto, other, feed, newest=28 if widens else 1000)
        answer = self._ask(oracle, model, feed)
        return None if _why(answer) else answer


def _drawn(graph, values):
    """The results of nodes that draw. Dropout does only if its third input says that it trains."""

    def draws(node):
        is_training = any(np.any(values.get(name, True)) for name in node.input[2:] if name)
        return node.op_type.startswith(_RANDOM) or (node.op_type == "Dropout" and is_training)

    drawing = (node for node in graph.node if any(map(draws, nested_nodes(node))))
    return {name for node in drawing for name in node.output}


def _downstream(graph, names):
    found = set(names)
    for _ in graph.node:  # They need not be sorted.
        for node in graph.node:
            if any(found.intersection(inner.input) for inner in nested_nodes(node)):
                found.update(node.output)
    return found


def _gap(ours, theirs):
    """The largest distance between two results, infinite where they cannot be subtracted."""
    if difference(ours, theirs) not in ("", "values") or not tolerance_of([theirs]):
        return np.inf if difference(ours, theirs) else 0
    with np.errstate(all="ignore"):
        gaps = np.abs(ours.astype(float) - theirs.astype(float))[mismatches(ours, theirs)]
    return np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0)


def _why(answer):
    return answer.why if isinstance(answer, NoAnswer) else ""


def _widened(value):
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.name in ("float16", "bfloat16", "float64"):
        with np.errstate(all="ignore"):
            return value.astype(np.float32)
    return value.astype(np.int32) if value.dtype.name in ("int16", "uint16") else value


def _alone(proto, node, feed, newest=1000):
    graph = onnx.GraphProto(name="alone", node=[node])
    declared = {value.name: value.type for value in proto.graph.input}
    for name, value in feed.items():
        item = value[0] if isinstance(value, list) and value else value
        if not isinstance(item, np.ndarray) or declared.get(name, onnx.TypeProto()).HasField(
            "optional_type"
        ):
            graph.input.add(name=name, type=declared.get(name))
            continue
        element = helper.np_dtype_to_tensor_dtype(item.dtype)
        kind = helper.make_tensor_type_proto(element, item.shape if item is value else None)
        graph.input.add(
            name=name, type=kind if item is value else helper.make_sequence_type_proto(kind)
        )
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
    model = onnx.ModelProto(
        ir_version=10, graph=graph, opset_import=proto.opset_import, functions=proto.functions
    )
    for entry in model.opset_import:
        entry.version = min(entry.version, newest)
    return model.SerializeToString()
