name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: python:3.11-bookworm
      # The clusters, the full disk and the sandboxes are made with namespaces. Podman needs cgroups of its own, and
      # storage that isn't itself an overlay.
      options: --privileged --init --shm-size=2g --cgroupns=host --volume=/tmp
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the install test clones this checkout
      - run: git config --global --add safe.directory '*'
      - run: echo 0 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns # Ubuntu's default stops bubblewrap
      - run: .ci/run
