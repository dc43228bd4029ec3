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
  - Start:
      - concepts.md
      - tutorial.md
      - design.md
      - coarse_graining.md
      - gallery.md
      - defaults.md
  - Model:
      - particles.md
      - molecules.md
      - cells.md
      - observables.md
      - simulations.md
  - Fit:
      - estimators.md
      - step.md
      - update_rules.md
      - trust.md
  - Run:
      - runs.md
      - inspecting.md
      - files.md
      - sweeps.md
      - devices.md
  - Look up:
      - reference.md
      - limits.md
      - performance.md
      - format.md
      - architecture.md
