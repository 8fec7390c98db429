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
  run:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: tests
            command: .ci/run
          - name: packages
            command: ./dev package && ./dev package sdist
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      # muster is tested on Debian 12. The suites make network namespaces, and start
      # containers that mount the checkout by the same path.
      - name: Run in Debian 12
        env:
          COMMAND: ${{ matrix.command }}
        run: |
          docker run --rm --init --privileged --network=host \
            --volume=/var/run/docker.sock:/var/run/docker.sock \
            --volume="$(type -P micromamba):/usr/local/bin/micromamba:ro" \
            --volume="$PWD:$PWD" --volume=/tmp:/tmp --workdir="$PWD" --env=COMMAND \
            debian:12 bash -ec '
              apt-get update -qq
              apt-get install -qqy ca-certificates docker.io docker-compose git python3
              git config --global --add safe.directory "$PWD"
              eval "$COMMAND"'
      - if: matrix.name == 'packages'
        uses: actions/upload-artifact@v4
        with:
          name: packages
          path: build/dist/
          if-no-files-found: error
