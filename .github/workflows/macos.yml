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
          for model in qwen3-8b qwen3.5-35b; do
            python -m benchmarks.real_shapes.checkpoints "$model" "$RUNNER_TEMP/$model"
            SECONDS=0
            mlxq convert "$RUNNER_TEMP/$model" --text-only -o "$RUNNER_TEMP/$model-4bit"
            echo "- $model: $SECONDS s by the clock" | tee -a "$GITHUB_STEP_SUMMARY"
            rm -r "${RUNNER_TEMP:?}/$model"
          done
