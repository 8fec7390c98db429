# `./dev docs` builds this into build/site. The site loads nothing from other hosts.
site_name: muster
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: /tools/
hooks: [docs/tools/linked_files.py]

nav:
  - Overview: index.md
  - Get started:
      - Install: install.md
      - PyTorch: start-pytorch.md
      - Python: start-python.md
      - C++: start-cpp.md
  - Move a job:
      - From Gloo: pytorch.md
      - From NCCL: delegates.md
      - From mpi4py: mpi.md
      - From tf.distribute: strategies.md
  - Debug a hang:
      - debugging.md
      - monitoring.md
  - Survive a failure:
      - elastic.md
      - failures.md
      - resolver.md
  - Run a cluster:
      - discovery.md
      - deployment.md
      - jobs.md
      - networks.md
      - security.md
      - gpu.md
  - Look something up:
      - collectives.md
      - python.md
      - python-reference.md
      - commands.md
      - cluster-file.md
      - protocol.md
      - performance.md
      - repository/CHANGELOG.md
  - Contribute:
      - repository/CONTRIBUTING.md
      - architecture.md
      - testing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra:
  generator: false
extra_css: [style.css]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client/python]
          options:
            allow_inspection: false
            filters: public
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
