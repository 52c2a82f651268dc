site_name: deform_compat
site_description: Deformable convolution and attention for PyTorch on any device
strict: true
use_directory_urls: false # So that site/index.html can be opened as a file.
exclude_docs: requirements.txt

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # Pygments colours the code instead, so the pages fetch nothing.
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # It reads the source, so the build needs no torch.
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
            heading_level: 3
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - how-to/install.md
      - how-to/run-a-cloned-project.md
      - how-to/speed-up.md
      - how-to/prove-it-in-ci.md
      - how-to/export.md
      - how-to/speed-up-onnx-runtime.md
      - how-to/use-a-gpu.md
      - how-to/use-ascend.md
      - how-to/switch-it-on-everywhere.md
      - how-to/draw-sampling-points.md
  - Concepts:
      - concepts/layers.md
      - concepts/routing.md
      - concepts/your-code.md
  - Reference:
      - reference/troubleshooting.md
      - Recipes: reference/recipes.md
      - reference/api.md
      - reference/settings.md
      - reference/commands.md
      - reference/report.md
      - reference/tolerances.md
      - reference/numerics.md
      - reference/back-ends.md
      - reference/extensions.md
      - reference/takeover.md
      - reference/cuda-as.md
      - reference/export.md
      - reference/platforms.md
      - reference/performance.md
  - Internals:
      - internals/architecture.md
      - internals/kernels.md
      - internals/adding.md
      - internals/testing.md
