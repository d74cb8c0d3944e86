# Finds out whether a merge request changes what a Keras program computes. Include this file, and
# set GPU_MATRIX_INSTALL to this project's git URL or wheel. The program, its arguments and the
# accepted findings are those of [tool.gpu-matrix] in pyproject.toml.
gpu-matrix-check:
  stage: test
  image: python:3.11
  timeout: 45 minutes
  needs: []
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    # GitLab caches only what is inside the project's folder.
    GPU_MATRIX_CACHE: $CI_PROJECT_DIR/.gpu-matrix/cache
  cache:
    key: gpu-matrix-check
    paths: [.gpu-matrix/cache]
    when: always
  before_script:
    - python3 -m venv "$CI_PROJECT_DIR.tmp/gpu-matrix"
    - '"$CI_PROJECT_DIR.tmp/gpu-matrix/bin/pip" install --quiet "${GPU_MATRIX_INSTALL:?}"'
  script:
    # Only a pipeline on the merged result has the first of these two.
    - base=${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}
    - git cat-file -e "$base^{commit}" 2>/dev/null || git fetch --quiet --depth=1 origin "$base"
    - >-
      "$CI_PROJECT_DIR.tmp/gpu-matrix/bin/gpu-matrix" check --old-ref "$base" --backend venv
      --out .gpu-matrix/out
  after_script:
    - '"$CI_PROJECT_DIR.tmp/gpu-matrix/bin/gpu-matrix" cache prune --older-than 7d'
  artifacts:
    when: always
    expose_as: gpu-matrix check
    paths: [.gpu-matrix/out/check/summary.md, .gpu-matrix/out/check/]
    reports:
      junit: .gpu-matrix/out/check/junit.xml
    expire_in: 1 month
