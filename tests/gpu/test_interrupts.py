import signal

import pytest
from graphs import assert_same, floats

import wgpu_runtime as wr
from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.lock import LOCK


def test_ctrl_c_inside_a_wgpu_callback_is_raised_and_loses_no_signal(monkeypatch, interruptible):
    finish, signals = native._finish, []

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        finish(*arguments)
        signals.append(arguments)

    tensor = wr.tensor(floats(1, 2))
    gpu = tensor.data._device._gpu
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "_finish", interrupted)
        fence = gpu.fence()
        for _ in range(100_000):
            gpu.poll(fence)
    assert signals and not LOCK._depth
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same(tensor.numpy(), floats(1, 2))


def test_ctrl_c_during_a_finalizers_work_is_raised_at_the_next_call(interruptible):
    LOCK.defer(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        wr.tensor([1.0])
    assert wr.tensor([1.0])[0] == 1
