# The dashboard's panels for HTTP and memory look for this job's name.
scrape_configs:
  - job_name: isoserve
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:8000"]
