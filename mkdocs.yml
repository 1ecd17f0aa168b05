site_name: ignite-tasks
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - tools/reference_pages.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
markdown_extensions:
  - pymdownx.superfences
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - finetuning.md
  - using-models.md
  - Manual:
      - experiments.md
      - extensions.md
      - custom-loops.md
      - porting.md
      - data.md
      - video-data.md
      - results.md
      - long-runs.md
      - many-runs.md
  - Systems:
      - glore.md
      - temporal.md
      - pcl.md
      - lipschitz.md
      - captioning.md
  - Project:
      - performance.md
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
