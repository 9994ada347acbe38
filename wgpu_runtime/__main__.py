from wgpu_runtime.cli import main

main()
