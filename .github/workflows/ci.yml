name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # some tests run the released commits
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # vLLM's CPU build needs the CPU build of torch. The repository variable holds the URL of PyTorch's CPU index.
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
