# The default deployment: `make serve`, or `serve run serve_config.yaml`. docs/settings.md lists every setting.
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: lapstrake
    import_path: lapstrake:build
    args:
      model: ibm-granite/granite-3.1-1b-a400m-instruct
      dtype: auto
      shards:
        - layers: 0-14
        - layers: 10-23
