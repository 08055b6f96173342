#!/usr/bin/env bash
# Runs `check` and the Paddle GPU tests on paddlepaddle-gpu. Arguments go to pytest.
# With an NVIDIA GPU it uses that, and the wheel that $PYTHON has. Without one, it installs
# paddlepaddle-gpu 2.6.2 into an environment of its own, and uses the stand-in GPUs.
# With ONLY_INSTALL=1 it stops once that environment is there.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/py:$PWD/tests:$PWD/tests/support
export TWINSTEP_TEST_GPU=1      # the tests may not skip for want of one
export GLOG_minloglevel=2       # Paddle's log, without its notes on each device
unset TWINSTEP_TEST_EVERYTHING  # torch is missing on purpose

if nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'; then
  "$python" -c 'import paddle, sys; sys.exit(not paddle.is_compiled_with_cuda())' || {
    echo "$python has no paddlepaddle-gpu. See docs/install.md, or set PYTHON." >&2
    exit 1
  }
  run=("$python" -m)
else
  environment=.venv-paddle-gpu requirements=tests/paddle_gpu/requirements.txt
  if ! cmp -s $requirements $environment/installed.txt; then
    echo "== installing paddlepaddle-gpu (3 GB) into $environment"
    "$python" -m venv $environment
    $environment/bin/pip install --quiet -r $requirements
    cp $requirements $environment/installed.txt
  fi
  python=$environment/bin/python
  run=("$python" -m gpu_stand_in)
fi

[ -z "${ONLY_INSTALL:-}" ] || exit 0

# An extension that `make build` has left is used, if it has CUDA and is newer than its sources.
core=$("$python" -c 'from twinstep import _core; _core.CUDA_BUILD and print(_core.__file__)' \
  2>/dev/null) || true
if [ -z "$core" ] || [ -n "$(find setup.py common_csrc -type f -newer "$core")" ]; then
  echo "== building twinstep"
  TWINSTEP_CUDA=1 "$python" setup.py --quiet build_ext --inplace
fi

status=0
echo "== check"
"${run[@]}" twinstep check || status=1
echo "== tests"
"${run[@]}" pytest -p gpu_stand_in.plugin -q --tb=short -m gpu -k "paddle and not torch" "$@" ||
  status=1
echo "== $([ $status = 0 ] && echo passed || echo FAILED), in $SECONDS s"
exit $status
