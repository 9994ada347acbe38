name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test

  # Their adapters are WARP over D3D12, and a virtual GPU over Metal. Both compile slowly.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --editable ".[test]" && playwright install chromium
      - run: wgpu-runtime devices && wgpu-runtime check
      - run: WGPU_RUNTIME_KERNELS=hardware wgpu-runtime check --limits baseline
      - run: ONE_IN=4 pytest --numprocesses auto --dist worksteal
