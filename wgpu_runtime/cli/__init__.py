"""The `wgpu-runtime` command."""
