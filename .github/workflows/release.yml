# Wheels with the C inside, and the source archive, kept as the run's artifacts. Nothing is
# published. pyproject.toml has cibuildwheel's settings. This workflow has not run yet.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Build
        run: |
          python -m pip install 'cibuildwheel>=3.2'
          python -m cibuildwheel --output-dir dist
      # Not in cibuildwheel's container, whose glibc is too old for MLX.
      - name: Check that each wheel has both C modules, and that one converts and generates
        run: |
          for wheel in dist/*.whl; do test "$(unzip -l "$wheel" | grep -c '\.so$')" = 2; done
          python -m pip install dist/*-cp312-*.whl
          cd "$RUNNER_TEMP"
          python -c "import mlxq.cpu._kernels, mlxq.quantize._search"
          python "$GITHUB_WORKSPACE/examples/convert_pth.py"
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/*.whl
          if-no-files-found: error

  source:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v7
        with:
          name: source
          path: dist/*.tar.gz
          if-no-files-found: error
