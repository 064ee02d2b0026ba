name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        target:
          - check
          - test
          - test-slow
          - test-browser
          - test-browser-vllm
          - test-clients
          - test-vllm
          - test-lock
          - test-images
        include:
          - { python: "3.14", target: test } # The GPU image has this Python.
    env:
      CHROMIUM: /usr/bin/google-chrome
      # For a slim CPU image, set this variable to the CPU index on PyTorch's install page.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # With no GPU here, the GPU image is built on its real base and serves on the embedded engine.
      # That base is larger than a runner's free disk, so toolchains that we do not use make room.
      - if: matrix.target == 'test-images'
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/share/swift /usr/local/.ghcup \
            /opt/hostedtoolcache/CodeQL
          docker image prune --all --force
          df -h /
      - if: matrix.target == 'test-slow' || matrix.target == 'test-browser'
        run: sudo apt-get update -qq && sudo apt-get install -y -qq haproxy
      - run: make ${{ matrix.target }}
