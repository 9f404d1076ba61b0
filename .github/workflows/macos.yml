# The Metal path, which Linux cannot run. This workflow has not run yet.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  metal:
    runs-on: macos-15 # Apple silicon
    timeout-minutes: 90
    defaults:
      run:
        shell: bash # with pipefail
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
      - name: Install
        run: |
          python -m pip install -e '.[test]'
          python -m playwright install chromium
      - name: Check that MLX is on Metal
        run: python -c "import mlx.core as mx; assert mx.metal.is_available(); print(mx.device_info())"
      - name: Test
        run: python -m pytest
      - name: Benchmark beside stock mlx-lm
        if: ${{ !cancelled() }}
        run: |
          model="$RUNNER_TEMP/smol-4bit"
          mlxq convert HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 -o "$model"
          mlxq generate "$model" --prompt "What is the capital of France?"
          mlxq bench "$model" --compare | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Convert real shapes
        if: ${{ !cancelled() }}
        run: |
          # Only a few blocks of each, as a runner has little disk and memory.
          cases=(default/qwen3-8b default/qwen3-30b default/gemma4-e2b)
          python -m benchmarks.real_shapes --work "$RUNNER_TEMP/shapes" --only "${cases[@]}" |
            tee -a "$GITHUB_STEP_SUMMARY"
          for case in "${cases[@]}"; do
            seconds=$(jq '."convert seconds" | round' "$RUNNER_TEMP/shapes/results/$case.json")
            echo "- $case: $seconds s by the clock" | tee -a "$GITHUB_STEP_SUMMARY"
          done
