global:
  scrape_interval: 5s

scrape_configs:
  - job_name: opserve
    static_configs:
      # The second is down unless the gpu profile is on.
      - targets: ["opserve:8000", "gpu:8000"]
