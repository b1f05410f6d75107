name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: hub-${{ runner.os }}
      # The Linux runner has Chromium and Java. With ExifTool, no test may be skipped there.
      - if: runner.os == 'Linux'
        run: |
          sudo apt-get -qq update && sudo apt-get -qq install libimage-exiftool-perl
          .ci/run
      - if: runner.os != 'Linux'
        run: python dev.py test
