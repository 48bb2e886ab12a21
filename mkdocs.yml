site_name: Belfry
strict: true
hooks: [ops/docs_site.py]
watch: [README.md, CHANGELOG.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

nav:
  - Belfry: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Move to Belfry:
          - moving-from-celery.md
          - moving-from-celery-beat.md
          - moving-from-cron.md
          - standalone.md
      - Build:
          - webhooks.md
          - live-progress.md
          - fan-out.md
          - pipeline.md
          - long-workflow.md
          - data-migration.md
          - business-calendars.md
          - testing.md
      - Run:
          - operating.md
          - rolling-deploys.md
          - no-broker.md
          - kubernetes.md
          - connections.md
  - Reference:
      - reference.md
      - existing-project.md
      - tasks.md
      - flow-control.md
      - concurrency.md
      - async.md
      - checkpoints.md
      - batches.md
      - canvases.md
      - workflows.md
      - step-lists.md
      - jobs.md
      - schedules.md
      - steps.md
      - admin.md
      - failure-mail.md
      - observability.md
      - stored-data.md
      - retention.md
      - encryption.md
      - commands.md
      - api.md
      - python-api.md
      - docstrings.md
  - Explanation:
      - guarantees.md
      - architecture.md
      - performance.md
  - Other schedulers' interfaces:
      - scheduler-db.md
      - task-groups.md
      - job-records.md
      - jobqueue.md
      - control-api.md
  - Changelog: changelog.md
