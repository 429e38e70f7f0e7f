name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ${{ matrix.os || 'ubuntu-latest' }}
    timeout-minutes: 75
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", targets: lint demo test }
          - { python: "3.12", targets: test-install notebooks JAX=newest }
          - { python: "3.11", targets: test JAX=0.10.0 }
          - { python: "3.12", targets: test JAX=0.11.2 }
          - { python: "3.12", targets: test JAX=newest }
          - { python: "3.11", targets: sanitize }
          - { python: "3.12", targets: demo, os: ubuntu-24.04-arm }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.targets }}
