# `mkdocs serve` shows the manual, and tests/test_docs.py builds it with --strict.
site_name: AutoParallel
site_dir: build/manual
theme: readthedocs
extra_css: [site/tables.css]
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Home: index.md
  - Tutorial: quickstart.md
  - Guides:
      - Training with parallelize: parallelize.md
      - Fine-tuning: fine-tuning.md
      - Skipping padding: padding.md
      - It does not fit: does-not-fit.md
      - Quantised weights and QLoRA: quantized.md
      - Training in float8: float8.md
      - Splitting every tensor: api.md
      - The training loop: training.md
      - Smaller optimizers: optimizers.md
      - Microbatches and pipelines: microbatches.md
      - Long sequences and experts: sequences-and-experts.md
      - Working with the module: module.md
      - Reading a plan: plans.md
      - Running on GPUs: gpus.md
      - Rules for your own ops: rules.md
      - Capturing a model: capture.md
      - Migration: migration.md
      - Troubleshooting: troubleshooting.md
  - Reference:
      - API reference: reference.md
      - The command line: cli.md
      - Stock models: models.md
      - Compatibility: compatibility.md
      - Limits: limits.md
  - Background:
      - Architecture: architecture.md
      - The cost model: cost-model.md
      - Performance: performance.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # The source is parsed and never imported, which keeps the build quick.
            allow_inspection: false
            extensions: [docs/site/docstrings.py]
            preload_modules: [compat]
            docstring_style: google
            docstring_options:
              warn_missing_types: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
