# Builds the wheels, the source archive and the Comfy registry's archive. A version tag also publishes them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x86_64, os: ubuntu-24.04, image: "pytorch/manylinux2_28-builder:cuda12.8", cuda: "ON" }
          - { name: linux-aarch64, os: ubuntu-24.04-arm, image: quay.io/pypa/manylinux_2_28_aarch64, cuda: "OFF" }
          - { name: windows, os: windows-2022, image: "", cuda: "ON" }
          - { name: macos, os: macos-14, image: "", cuda: "OFF" }
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.image }}
    env:
      MACOSX_DEPLOYMENT_TARGET: "12.0"
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'Linux'
        run: |
          /opt/python/cp312-cp312/bin/python -m venv .venv
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - if: runner.os != 'Linux'
        uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os == 'Windows'
        uses: Jimver/cuda-toolkit@v0.2.24
        with:
          cuda: 12.8.1
          method: network
          sub-packages: '["nvcc", "cudart", "thrust"]'
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - if: runner.os == 'Windows'
        run: echo CXX=clang-cl >> "$GITHUB_ENV"
      # The oldest torch that the library serves.
      - run: python -m pip install torch==2.10.0 --index-url https://download.pytorch.org/whl/cpu
      - run: scripts/release wheel -DINT8_CUDA=${{ matrix.cuda }}
      - run: python -m pip install dist/*.whl safetensors
      - run: python tests/install/main_job.py native
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.name }}
          path: dist/*.whl

  archives:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: scripts/release sdist
      - run: scripts/release archive
        env:
          REPOSITORY_URL: ${{ github.server_url }}/${{ github.repository }}
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: dist/*
      - if: github.ref_type == 'tag'
        run: gh release create "$GITHUB_REF_NAME" dist/* --notes-file CHANGELOG.md
        env:
          GH_TOKEN: ${{ github.token }}
      - if: github.ref_type == 'tag'
        working-directory: build/release/archive
        run: comfy --skip-prompt --no-enable-telemetry node publish --token "$TOKEN"
        env:
          TOKEN: ${{ secrets.REGISTRY_ACCESS_TOKEN }}
