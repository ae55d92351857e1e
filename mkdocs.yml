site_name: alx
site_description: Training under constraints with JAX and Optax
site_dir: build/site
strict: true
hooks: [docs/site_hooks.py]
watch: [README.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: "*.py.md"

theme:
  name: material
  font: false # The site loads nothing from another host.
  features: [toc.integrate, navigation.sections, navigation.footer, content.code.copy, search.highlight]

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - How to:
      - docs/fit.md
      - docs/recipes.md
      - docs/distributed.md
      - docs/rates.md
      - docs/finishing.md
      - docs/projection.md
      - docs/scientific.md
      - docs/samples.md
      - docs/jobs.md
      - docs/troubleshooting.md
  - Explanation:
      - docs/multipliers.md
      - docs/auto.md
      - docs/verdict.md
  - Notebooks:
      - notebooks/1_the_idea.ipynb.md
      - notebooks/2_peak_by_projection.ipynb.md
      - notebooks/3_fair_classifier.ipynb.md
      - notebooks/4_sparse_autoencoder.ipynb.md
      - notebooks/5_data_parallel.ipynb.md
      - notebooks/6_safe_policy.ipynb.md
  - Reference:
      - docs/methods.md
      - docs/api.md
      - docs/benchmarks.md
      - CHANGELOG.md
      - docs/contributing.md
