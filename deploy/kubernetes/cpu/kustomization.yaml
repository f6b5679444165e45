resources: [../shared, server.yaml, scaling.yaml]
images:
  - {name: opserve, newName: registry.example.com/opserve, newTag: cpu}
