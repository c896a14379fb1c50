site_name: robgrad_fast
theme:
  name: material
  font: false
nav:
  - Overview: index.md
  - Guide: guide.md
  - AutoRobGrad: auto.md
  - Training set-ups: training.md
  - Groups of examples: groups.md
  - Hugging Face: hugging_face.md
  - Will balancing help?: diagnose.md
  - Methods: methods.md
  - Many tasks: many_tasks.md
  - Kernels: kernels.md
  - GPUs: gpu.md
  - Performance: performance.md
  - Scoreboard: scoreboard.md
  - Results: results.md
  - API reference: api.md
  - Development: development.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_", "!^(weigh|initial_state|needs_gram|signed_weights)$"]
