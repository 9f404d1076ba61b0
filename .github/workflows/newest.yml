# The tests on the newest release of everything, past our own bounds, so that a change in mlx-lm
# or transformers shows here before it reaches users. This workflow has not run yet.
name: Newest releases

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: macos-15 # Apple silicon, where MLX is released first
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - name: Install
        run: |
          python -m pip install -e '.[test]'
          python -m pip install --upgrade --upgrade-strategy eager mlx mlx-lm mlx-vlm transformers scipy
          python -m playwright install chromium
          python -m pip list
      - name: Test
        run: python -m pytest
