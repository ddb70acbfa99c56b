site_name: jaxrl_llm
site_dir: build/site
strict: true
hooks: [docs/mkdocs_hooks.py] # which chooses the files, and takes the navigation from the README
watch: [README.md, CHANGELOG.md]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # its fonts would come from another host
  icon:
    logo: material/lambda
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [docs/site.css]

plugins:
  - search:
      separator: '[\s\-,.:=()"`/]+' # so that max_lag finds --config.rollout.max_lag=1

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
