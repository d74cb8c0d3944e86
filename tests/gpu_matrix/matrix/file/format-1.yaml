# Every key of format 1. Later releases must read it as this one does.
format: 1
tensorflow:
  - "2.15"
  - "2.20"
  - "2.22"
  - {version: "2.22", keras: tf-keras}
gpus: [1, 2]
workers: [1]
shards: 8
seed: 7
threads: 3
onednn: false
memory: 6g
tolerance: {plain: 0.01, versions: 0.03}

workloads:
  - mnist
  - name: prices
    file: models/prices.py
    function: make
    metric: mae
    goal: min
    floor: 2.5
    requirements: [pandas==2.2.3]
    data: {houses: data/houses}
    profiles:
      quick: {floor: 4, train_rows: 500}

exclude:
  - {workload: prices, keras: "2"}
  - {tensorflow: "2.20", gpus: 2}
include:
  - {tensorflow: "2.22", keras: "3.12.0", gpus: 4, workload: mnist}
  - {tensorflow: "2.22", gpus: 2, workers: 2, workload: mnist, profiles: [nightly]}

profiles:
  quick: {epochs: 4, batch_size: 64, floor: 0.9, timeout: 10m}
  nightly:
    tensorflow: newest
    tests: none
    exclude: {workload: prices}
