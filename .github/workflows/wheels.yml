# Builds a wheel on each platform, installs it, and runs the tests that depend most on the platform.
name: wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build
        run: python -m pip wheel --no-deps --wheel-dir dist .
      - name: Install
        # Without its source folder, the tests can import only what the wheel holds.
        run: |
          python -m pip install "$(echo dist/*.whl)[test]"
          rm -r ti_adstack
      - name: Test
        run: >-
          python -m pytest -n auto tests/executor tests/memory tests/backends tests/compile
          tests/language/test_printing.py tests/language/test_control_flow.py tests/session/test_overwrites.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
