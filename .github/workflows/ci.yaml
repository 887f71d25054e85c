name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  lint-and-test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3 # `make` installs the Python of .python-version with it
      - name: Free disk space for vLLM, and allow the sandbox's user namespaces
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
