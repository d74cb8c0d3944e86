# `nox -s docs` builds the manual. site/ is left to `gpu-matrix publish`.
site_name: keras-multi-gpu
site_dir: build/docs
use_directory_urls: false  # so that the pages can be opened without a server
strict: true

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # read the source, so that TensorFlow is not needed
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - tutorial.md
  - design.md
  - How-to guides:
      - how-to/check-a-model.md
      - how-to/get-identical-weights.md
      - how-to/custom-loops.md
      - how-to/several-workers.md
      - how-to/resume.md
      - how-to/run-the-matrix.md
      - how-to/use-podman.md
      - how-to/write-a-workload.md
      - how-to/check-an-upgrade.md
      - how-to/check-pull-requests.md
      - how-to/set-up-ci.md
  - Reference:
      - reference/wrapper.md
      - reference/api.md
      - reference/multi-gpu-train.md
      - reference/gpu-matrix.md
      - reference/check.md
      - reference/atlas.md
      - reference/matrix-file.md
      - reference/output.md
      - reference/verdict.md
      - reference/timing.md
      - reference/exactness.md
      - reference/performance.md
      - reference/rehearsal.md
