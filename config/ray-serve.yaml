# serve run config/ray-serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: rushlight
    import_path: app.ray_serve:build
    route_prefix: /
    args: # any of Rushlight's settings
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      cache_mb: 1024
    deployments:
      - name: rushlight
        num_replicas: 2
        ray_actor_options:
          num_cpus: 1 # a replica computes on this many threads
