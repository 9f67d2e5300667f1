name: Lint, types and tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.name }} torch, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: oldest, python: "3.11", torch: "torch==2.11.*" }
          - { name: newest, python: "3.12", torch: "torch" }
          - { name: newest, python: "3.14", torch: "torch" }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # The CUDA build, since it brings the Triton that the kernels are compiled with, offline.
      - name: Install torch
        run: python -m venv .venv && .venv/bin/python -m pip install --no-cache-dir "${{ matrix.torch }}"
      - run: make lint
      - run: make test
