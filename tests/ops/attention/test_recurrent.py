import numpy as np
import pytest
from graphs import assert_same, check_op, noise, oracle, run, single
from hypothesis import given, settings
from hypothesis import strategies as st

import wgpu_runtime as wr

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def operands(op_type, steps=4, batch=2, hidden=4, ways=1, features=3):
    """X, W, R, B, sequence_lens, the initial states, and an LSTM's peepholes."""
    width = GATES[op_type] * hidden
    arrays = [
        noise(steps, batch, features),
        noise(ways, width, features) / 2,
        noise(ways, width, hidden, seed=1) / np.float32(2 * hidden**0.5),
        noise(ways, 2 * width) / 2,
        (noise(batch, dtype=np.int32) % (steps + 1)).astype(np.int32),
        noise(ways, batch, hidden, seed=2),
    ]
    cell = [noise(ways, batch, hidden, seed=3), noise(ways, 3 * hidden, seed=4)]
    return arrays + cell * (op_type == "LSTM")


@pytest.mark.parametrize("op_type", GATES)
@settings(max_examples=7)
@given(
    steps=st.integers(1, 6),
    batch=st.integers(1, 5),
    hidden=st.sampled_from([3, 8, 33]),
    direction=st.sampled_from(["forward", "reverse", "bidirectional"]),
    clip=st.sampled_from([None, 0.7]),
    data=st.data(),
)
def test_cells_agree_with_onnx_runtime(
    device, op_type, steps, batch, hidden, direction, clip, data
):
    arrays = operands(op_type, steps, batch, hidden, 1 + (direction == "bidirectional"))
    arrays[3:] = [array if data.draw(st.booleans()) else None for array in arrays[3:]]
    option = {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(op_type)
    check_op(
        device,
        op_type,
        *arrays,
        constant=data.draw(st.sampled_from([(), (1, 2, 3)])),
        outputs=2 + (op_type == "LSTM"),
        hidden_size=hidden,
        direction=direction,
        clip=clip,
        **({option: data.draw(st.integers(0, 1))} if option else {}),
    )


@pytest.mark.parametrize(
    ("op_type", "activations", "alphas", "betas"),
    [
        ("LSTM", "HardSigmoid Elu Tanh Sigmoid ScaledTanh Affine", [0.3, 0.9, 2, 0.5], [0.4, 2, 1]),
        ("GRU", "Sigmoid LeakyRelu Softsign ThresholdedRelu", [0.2, 0.1], []),
        ("RNN", "Relu Softplus", [], []),
    ],
)
def test_activations(software_device, op_type, activations, alphas, betas):
    check_op(
        software_device,
        op_type,
        *operands(op_type, ways=2)[:4],
        hidden_size=4,
        direction="bidirectional",
        activations=activations.split(),
        activation_alpha=alphas or None,
        activation_beta=betas or None,
    )


def test_batch_first_layout(device):
    arrays = operands("LSTM", batch=3, ways=2)
    options = {"outputs": 3, "hidden_size": 4, "direction": "bidirectional"}
    y, *ends = oracle(*single("LSTM", *arrays, **options))
    swapped = [a.swapaxes(0, 1) if index in (0, 5, 6) else a for index, a in enumerate(arrays)]
    actual = run(*single("LSTM", *swapped, layout=1, **options), device)
    expected = [y.transpose(2, 0, 1, 3), *(end.swapaxes(0, 1) for end in ends)]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs)


def test_a_long_sequence_in_float16(software_device):
    arrays = [a.astype(np.float16) for a in operands("LSTM", 200, 1, 64, features=40)[:4]]
    check_op(software_device, "LSTM", *arrays, constant=(1, 2, 3), hidden_size=64, tolerance=2e-3)


@pytest.mark.parametrize("length", [5, -1])
def test_a_length_beyond_the_input_is_an_error(software_device, length):
    arrays = *operands("RNN")[:4], np.array([1, length], np.int32)
    with pytest.raises(wr.InputError, match="sequence length is not from 0 to 4"):
        run(*single("RNN", *arrays, hidden_size=4), software_device)


def test_no_steps_end_in_zeros_whatever_the_initial_state(device):
    arrays = noise(0, 1, 2), noise(1, 8, 2), noise(1, 8, 2), None, None, noise(1, 1, 2)
    check_op(device, "LSTM", *arrays, hidden_size=2, outputs=2)
