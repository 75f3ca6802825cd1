name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    # The project is developed on Debian 12, whose clang-format and clang-tidy define its style.
    container:
      image: debian:12
      options: --init --privileged # for the tests that make network namespaces and trace processes
    timeout-minutes: 90
    steps:
      - name: Install git, which the checkout needs
        run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run
