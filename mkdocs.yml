site_name: bptt_fit
site_dir: build/manual
strict: true
use_directory_urls: false # so that the pages open from the disk too

theme:
  name: mkdocs
  highlightjs: false # it would be fetched from another site

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: public
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - Jobs:
      - assembly.md
      - measurements.md
      - coarse_graining.md
      - protocols.md
      - scale.md
  - Concepts:
      - concepts.md
      - models.md
      - gradients.md
      - trust.md
      - runs.md
  - Look up:
      - gallery.md
      - reference.md
      - limits.md
      - performance.md
      - format.md
      - contributing.md
