name: Exact counts

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  counts:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: pyproject.toml
      - run: python -m pip install .
      - name: Check the full-size models against bench/counts.json
        run: python -m compilefast.bench counts
