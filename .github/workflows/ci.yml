name: CI

on:
  push:
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The default build of torch brings gigabytes of CUDA libraries, and a hosted runner has a small disk and no GPU.
      # .ci/run then finds the environment installed, and keeps it.
      - name: Install with the CPU build of torch
        run: make install TORCH=cpu
        env:
          PIP_NO_CACHE_DIR: "1"
      - name: Lint and test
        run: .ci/run
