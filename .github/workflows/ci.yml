name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.script }}
    strategy:
      fail-fast: false
      matrix:
        script:
          - .ci/run
          - scripts/test-sanitizers address
          - scripts/test-sanitizers thread
          - scripts/test-install
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Take PyTorch without CUDA
        if: matrix.script == '.ci/run'
        run: echo PIP_FIND_LINKS=https://download.pytorch.org/whl/cpu/torch/ >> "$GITHUB_ENV"
      - name: Install qemu and a compiler cache
        if: matrix.script == 'scripts/test-install'
        run: |
          sudo apt-get update && sudo apt-get install --yes ccache qemu-user
          echo CMAKE_CXX_COMPILER_LAUNCHER=ccache >> "$GITHUB_ENV"
      - run: ${{ matrix.script }}

  wheels:
    if: github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run cibuildwheel==4.4.0
      - uses: actions/upload-artifact@v5
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
