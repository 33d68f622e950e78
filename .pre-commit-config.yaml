# The checks of `make lint`. They run from .venv, so their versions are those in constraints.txt: `make install` first.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi, jupyter, markdown]
        require_serial: true
      # A change in one module can break the types of another, so mypy checks all the files that pyproject.toml names.
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(alignment/.*\.pyi?|pyproject\.toml)$
        pass_filenames: false
