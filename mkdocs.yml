site_name: rslossbench
site_description: Benchmark losses and models for remote-sensing segmentation with partial labels.
copyright: MIT License
use_directory_urls: false  # the built site can be opened without a web server

theme:
  name: material
  font: false  # system fonts: the site requests nothing from other hosts
  icon:
    logo: material/satellite-variant
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light mode }
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
    - toc.follow

extra_css:
  - assets/extra.css

nav:
  - Home: index.md
  - Guide:
      - Tutorial: guide/tutorial.md
      - Tutorial, paper and map: guide/paper.md
      - Running a grid: guide/running.md
      - Suites: guide/suites.md
      - Tuning: guide/tuning.md
      - Reports: guide/report.md
      - Figures: guide/figures.md
      - Resuming and scaling: guide/scaling.md
      - GPUs: guide/gpu.md
      - Named datasets: guide/datasets.md
      - torchgeo datasets: guide/torchgeo.md
      - Splits: guide/splits.md
      - Losses: guide/losses.md
      - Models: guide/models.md
      - Ensembles: guide/ensembles.md
      - Smoothing: guide/smoothing.md
      - Hyperspectral and LiDAR: guide/hyperspectral.md
      - Training: guide/training.md
      - Augmentations: guide/augmentations.md
      - Scoring: guide/scoring.md
      - Prediction: guide/prediction.md
      - Your own code: guide/own-code.md
      - Plugins: guide/plugins.md
      - Metrics, listeners, executors: guide/plugin-tools.md
  - Reference:
      - Python API: reference/api.md
      - Command line: reference/cli.md
      - Own data:
          - Dataset file: reference/dataset-file.md
          - Generating a dataset file: reference/data-init.md
          - File formats: reference/file-formats.md
          - Imagery and masks: reference/imagery.md
          - Vector labels: reference/vector-labels.md
          - Units and pixel sizes: reference/units.md
      - Cache: reference/cache.md
      - Run directories: reference/run-directories.md
      - Glossary: reference/glossary.md
  - Benchmarks:
      - Regenerating the figures: benchmarks/index.md
      - Segmentation results: benchmarks/results.md
      - Hyperspectral results: benchmarks/hyperspectral-results.md
      - Speed: benchmarks/speed.md

exclude_docs: |
  /_build_support/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

watch:
  - rslossbench

hooks:
  - docs/_build_support/api_page.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions:
              - docs/_build_support/runtime_signature.py
            filters: ["!^_"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

markdown_extensions:
  - admonition
  - attr_list
  - mkdocs-click
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3
