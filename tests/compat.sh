#!/usr/bin/env bash
# Runs the suite's core under other versions of the frameworks, each alone in an environment, and
# installs from an sdist and from git. The extension must be built in place; it suits them all.
# Arguments choose among "routes" and pip requirements. Environments and logs go to $OUT.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
out=${OUT:-.venv-compat}
mkdir -p "$out"
export PYTHONPATH=$PWD/py
unset TWINSTEP_TEST_EVERYTHING  # the other framework is missing on purpose
[ $# != 0 ] || set -- routes torch==2.11.0 torch==2.14.1 paddlepaddle==3.0.0 paddlepaddle-gpu==2.6.2
core=(
  tests/step/test_{clip,layout,ops,optimizer,scaler}.py tests/numerics/test_parity.py
  tests/step/test_steady.py tests/rules/test_beside_stock.py tests/trainers/test_timm.py
  tests/saving/test_{checkpoint,state_dict,torch_state}.py tests/frameworks/test_{paddle,torch}.py
  tests/static tests/step/test_sparse.py
  tests/memory/test_packed_state.py tests/guards/test_{spikes,tensor_clips,combined}.py
)

routes() {
  TWINSTEP_TEST_ROUTES="sdist git" "$python" -m pytest -q --tb=short tests/package/test_install.py \
    -k "with_one_framework"
}

version() {
  local bin=$out/${1/==/-}/bin extra=()
  [ "$1" != torch==2.14.1 ] || extra=(torchvision==0.29.1 timm==1.0.32)
  [ -x "$bin/pip" ] || "$python" -m venv "${bin%/bin}" || return
  "$bin/pip" install --quiet "$1" "${extra[@]}" numpy safetensors filelock packaging \
    setuptools pytest ml_dtypes &&
    "$bin/python" -m twinstep check &&
    "$bin/python" -m pytest -q --tb=short -rfE -m "not gpu" -k "not emulated" \
      "${core[@]}"
}

status=0
for item in "$@"; do
  log=$out/${item/==/-}.log
  if [ "$item" = routes ]; then routes; else version "$item"; fi >"$log" 2>&1 || {
    status=1
    echo "$item FAILED; see $log"
  }
  echo "$item: $(tail -n 1 "$log")"
done
exit $status
