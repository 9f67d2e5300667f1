name: Base against head on a GPU

# It needs a self-hosted runner with the label "gpu". A maintainer starts it by labelling a pull request
# "benchmark", so no code runs on that machine unread.
on:
  pull_request:
    types: [labeled]

permissions:
  contents: read

jobs:
  compare:
    if: github.event.label.name == 'benchmark'
    # Set on the job, so that adding some other label does not cancel a run that is waiting.
    concurrency:
      group: gpu-regression
      cancel-in-progress: false
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          path: head
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the libraries that both sides use
        run: python -m venv "$RUNNER_TEMP/venv" && "$RUNNER_TEMP/venv/bin/python" -m pip install ./head
      # Each side runs the code of its own folder. Exit code 1 means a failed row, which compare reports.
      # The group above covers this repository only; the lock covers every runner on the machine.
      - name: Measure
        run: |
          exec 9>>/tmp/compilefast-gpu.lock
          flock 9
          for side in base head; do
            (cd "$side" && "$RUNNER_TEMP/venv/bin/python" -m compilefast.bench --device cuda \
              --suite ../head/bench/suites/regression.toml -o "$RUNNER_TEMP/$side.json") || [ $? -eq 1 ]
          done
      - name: Compare
        working-directory: head
        run: |
          "$RUNNER_TEMP/venv/bin/python" -m compilefast.bench compare "$RUNNER_TEMP/base.json" "$RUNNER_TEMP/head.json"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: ${{ runner.temp }}/*.json
