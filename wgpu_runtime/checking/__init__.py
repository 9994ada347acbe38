"""`wgpu-runtime check`: seeded cases of every kernel, against NumPy, in a child process."""

from wgpu_runtime.checking.supervisor import Result, Supervisor, case_names
