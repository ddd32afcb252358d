site_name: samerun
use_directory_urls: false # so that site/index.html also works as a file
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences, toc]
extra_css: [tables.css]
hooks: [docs/reference/build.py]
exclude_docs: |
  reference/build.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: [index.md, tutorial.md, concepts.md, migrating.md]
  - In Python: [trainer.md, algorithms.md, metrics.md, handlers.md, engine.md]
  - Running: [runs.md, scale.md, bitwise.md, gpu.md, guarantees.md, report.md]
  - From the command line: [command-line.md, sweeps.md, export.md, datasets.md]
  - Recipes: [classify.md, tables.md, segment.md, diffusion.md, dialogue.md, lm.md, preference.md, grpo.md, generate.md]
  - Reference: [reference/python.md, reference/keys.md, reference/commands.md]
  - The project: [speed.md, architecture.md, developing.md]
