site_name: renomlike
site_description: Define-by-run automatic differentiation and neural networks on NumPy arrays
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks/reference.py] # Adds the API reference.
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members: false
            show_bases: false
            show_source: false
            show_root_toc_entry: false
            separate_signature: false
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            extensions: [docs/hooks/examples.py]

nav:
  - index.md
  - Basics:
      - concepts.md
      - numpy.md
      - gradients.md
      - transforms.md
      - scipy.md
      - from-renom.md
      - from-pytorch.md
  - Models:
      - models.md
      - normalization.md
      - sequences.md
      - attention.md
      - pretrained.md
      - custom-ops.md
  - Training:
      - optimizers.md
      - data.md
      - training.md
      - saving.md
      - exchange.md
      - sharing.md
      - tools.md
  - Speed:
      - gpu.md
      - capture.md
      - fusion.md
      - performance.md
      - recompute.md
      - several-gpus.md
  - architecture.md
