#!/usr/bin/env bash
# Tests the trainers whose requirements disagree with .venv's. Each gets a thin environment in
# .venv-trainers, with the packages of its list here laid over those of .venv. The lists have only
# what the tests import, so nothing is resolved. Arguments choose among the lists' names.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-.venv/bin/python}
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1  # a package of .venv may name one that its overlay lacks
packages='import site; print(site.getsitepackages()[0])'
[ $# != 0 ] || set -- paddleformers paddlenlp torchtitan transformers-4 recipes

status=0
for name in "$@"; do
  environment=.venv-trainers/$name requirements=tests/overlays/$name.txt
  if ! cmp -s "$requirements" "$environment/installed.txt"; then
    echo "== installing $name into $environment"
    "$python" -m venv --clear --without-pip "$environment"
    own=$("$environment/bin/python" -c "$packages")
    "$python" -m pip install --quiet --no-deps --no-compile --use-pep517 --target "$own" \
      -r "$requirements"
    "$python" -c "$packages" >"$own/underlay.pth"
    cp "$requirements" "$environment/installed.txt"
  fi
  case $name in
    transformers-4)
      tests=(tests/trainers/test_{trainers,transformers,trainers_on_ranks}.py -k "transformers or two_ranks")
      ;;
    *) tests=("tests/overlays/test_$name.py") ;;
  esac
  echo "== $name"
  "$environment/bin/python" -m pytest -q --tb=short --disable-warnings "${tests[@]}" || status=1
done
echo "== $([ $status = 0 ] && echo passed || echo FAILED), in $SECONDS s"
exit $status
