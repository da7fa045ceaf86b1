name: Review

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  review:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - id: install
        run: make install
      - name: Compare the data and the scores
        env: # A pull request is checked out as a merge, whose first parent is its base.
          BASE: ${{ github.event_name == 'push' && github.event.before || 'HEAD~1' }}
        run: |
          git cat-file -e "$BASE^{commit}" || BASE=$(git rev-list --first-parent --max-count 2 HEAD | tail -n 1)
          mapfile -t accepted < <(git log --format=%B "$BASE..HEAD" | sed -n 's/^Accept-Scores: *\([[:alnum:]_-]*\) *$/--accept=\1/p')
          .venv/bin/ageline diff "$BASE" HEAD --markdown --check "${accepted[@]}" 2>&1 | tee -a "$GITHUB_STEP_SUMMARY"
        shell: bash
      - name: Test
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: make test
