name: gpu-matrix check
description: Finds out whether a pull request changes what a Keras program computes.

inputs:
  arguments:
    description: >-
      The arguments of `gpu-matrix check`, quoted as in a shell. Without a program, that of
      [tool.gpu-matrix] in pyproject.toml runs.
    default: ""
  base:
    description: The commit to compare with. By default it is the pull request's target branch.
    default: ""
  working-directory:
    description: The folder in which the program starts.
    default: .
  python-version:
    description: The Python of both sides.
    default: "3.11"
  artifact-name:
    description: The name under which the result is uploaded. Each use in a workflow needs its own.
    default: gpu-matrix-check

outputs:
  junit:
    description: The path of the result as JUnit XML.
    value: ${{ runner.temp }}/gpu-matrix/${{ inputs.artifact-name }}/check/junit.xml

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - name: Install gpu-matrix
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/gpu-matrix-tool"
        "$RUNNER_TEMP/gpu-matrix-tool/bin/pip" install --quiet "$GITHUB_ACTION_PATH"

    - id: cache
      uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/gpu-matrix-cache
        key: >-
          gpu-matrix-${{ runner.arch }}-${{ steps.python.outputs.python-version }}-${{ inputs.artifact-name }}-${{
          hashFiles('**/uv.lock', '**/poetry.lock', '**/pylock.toml', '**/requirements*.txt', '**/pyproject.toml') }}
        restore-keys: gpu-matrix-${{ runner.arch }}-${{ steps.python.outputs.python-version }}-

    - name: Check
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GPU_MATRIX_ARGUMENTS: ${{ inputs.arguments }}
        GPU_MATRIX_BASE: ${{ inputs.base }}
        GPU_MATRIX_TARGET: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
        GPU_MATRIX_OUT: ${{ runner.temp }}/gpu-matrix/${{ inputs.artifact-name }}
        GPU_MATRIX_CACHE: ${{ runner.temp }}/gpu-matrix-cache
      run: |
        base=${GPU_MATRIX_BASE:-$GPU_MATRIX_TARGET}
        # A pull request is checked out as a merge, whose first parent is the target branch's tip.
        if [[ -z $GPU_MATRIX_BASE && $GITHUB_REF == refs/pull/*/merge && $(git rev-parse HEAD) == "$GITHUB_SHA" ]]; then
          base=$(git cat-file commit HEAD | awk '/^parent / && !seen++ {print $2}')
        fi
        if ! git cat-file -e "$base^{commit}" 2>/dev/null && git fetch --quiet --depth=1 origin "$base"; then
          base=$(git rev-parse FETCH_HEAD)
        fi
        mapfile -d '' words < <(xargs --no-run-if-empty printf '%s\0' <<<"$GPU_MATRIX_ARGUMENTS")
        tool=$RUNNER_TEMP/gpu-matrix-tool/bin/gpu-matrix log=$RUNNER_TEMP/gpu-matrix.log status=0

        # The runner would obey a line of the output that looks like one of its commands.
        token=$(cat /proc/sys/kernel/random/uuid)
        echo "::stop-commands::$token"
        "$tool" check --old-ref "$base" --backend venv --out "$GPU_MATRIX_OUT" "${words[@]}" 2>&1 | tee "$log" || status=$?
        echo "::$token::"

        if [[ -f $GPU_MATRIX_OUT/check/summary.md ]]; then
          cat "$GPU_MATRIX_OUT/check/summary.md"
        else
          printf '## The check could not be made\n\n'
          tail -n 5 "$log" | sed 's/^/    /'
        fi >>"$GITHUB_STEP_SUMMARY"
        "$tool" cache prune --older-than 1d >/dev/null || true
        exit "$status"

    - if: ${{ !cancelled() && steps.cache.outputs.cache-hit != 'true' }}
      uses: actions/cache/save@v5
      with:
        path: ${{ runner.temp }}/gpu-matrix-cache
        key: ${{ steps.cache.outputs.cache-primary-key }}

    - if: ${{ !cancelled() }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ inputs.artifact-name }}
        path: ${{ runner.temp }}/gpu-matrix/${{ inputs.artifact-name }}/check
        if-no-files-found: ignore
