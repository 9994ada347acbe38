"""What importing the package costs those who use little of it."""

from processes import script


def test_importing_it_and_touching_every_name_opens_no_device_and_loads_no_extra():
    script("""
        import sys
        import wgpu_runtime as wr

        assert not {"numpy", "onnx", "wgpu"} & sys.modules.keys()
        assert all(hasattr(wr, name) for name in (*wr.__all__, *dir(wr)))
        import wgpu_runtime.backend, wgpu_runtime.ray

        assert not wr.memory.device.open_devices
        assert wr.gpu.adapters._enumerate.cache_info().misses == 0
        unwanted = (
            "IPython ipykernel ipywidgets anywidget traitlets jupyter_client jupyter_core "
            "ray PIL huggingface_hub tokenizers onnxruntime torch pytest"
        )
        assert not (loaded := sys.modules.keys() & unwanted.split()), loaded
    """)
