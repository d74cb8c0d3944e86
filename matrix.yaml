# yaml-language-server: $schema=matrix.schema.json
# The cells that `nox -s gpu_matrix` runs. docs/reference/matrix-file.md describes every key.

# Each version comes with the Keras of its time, unless its row names another.
tensorflow: ["2.15", "2.16", "2.17", "2.18", "2.19", "2.20", "2.21", "2.22"]
gpus: [1, 2, 4]

include:
  - {tensorflow: "2.22", keras: tf-keras, gpus: [1, 2, 4]}
  - {tensorflow: "2.22", keras: "3.13.2", gpus: [1, 4], profiles: [full]}
  - {tensorflow: "2.20", keras: "3.13.2", python: "3.13", gpus: [1, 4], profiles: [full]}  # Colab
  - {tensorflow: "2.22", gpus: 2, workers: 2, profiles: [full]}

# docs/reference/verdict.md derives the floors and tolerances from the spread between seeds.
profiles:
  quick:
    tensorflow: [oldest, newest, tf2.22-tfkeras]
    exclude:
      - {keras: tf-keras, gpus: [1, 2]}
    floor: 0.87
    tolerance: 0.048
    timeout: 15m
    memory: 4g
  full:
    floor: 0.986
    tolerance: 0.004
    timeout: 3h
    memory: 8g
