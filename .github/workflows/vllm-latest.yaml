name: Newest vLLM

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash # with pipefail, so that `tee` does not hide a failure

jobs:
  compatibility:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    env:
      VLLM_NO_USAGE_STATS: "1"
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3 # `make` installs the Python of .python-version with it
      - name: Free disk space for vLLM
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install the newest vLLM and its dependencies
        id: install
        run: |
          make .venv/installed
          .venv/bin/uv pip install --python .venv/bin/python --upgrade-package vllm vllm
      # The new tables make the plugin accept this release, so that the next steps can test its remedies.
      - name: Regenerate the tables and list what differs
        run: |
          echo '```' >> "$GITHUB_STEP_SUMMARY"
          make --silent vllm-tables | tee --append "$GITHUB_STEP_SUMMARY"
      - name: Compare the translator's verdicts with vLLM's constructors
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: make oracle
      - name: Run the exactness suite
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        # A stored patch is valid only for the release series that it was planned for.
        run: .venv/bin/pytest -m "not gpu" -k "not stored_patch" tests/plugin
      - name: Fail if the committed tables describe another release
        if: ${{ !cancelled() }}
        run: git diff --exit-code --stat
