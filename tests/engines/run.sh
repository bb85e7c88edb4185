#!/bin/bash
# Test this checkout on the real vLLM and verl, with loopback as the only network.
# Usage: tests/engines/run.sh [--gpu] [pytest's arguments]
# The engines' environment (10 GB) is made on first use and kept in $CAFT_ENGINES, or ~/.cache/caft/engines.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../.." && pwd)
cache=${CAFT_ENGINES:-$HOME/.cache/caft/engines}
python=$cache/venv/bin/python
marks="not gpu"
if [ "${1:-}" = --gpu ]; then marks=gpu && shift; fi
unset PYTHONDONTWRITEBYTECODE # or each of the engines' many processes compiles torch anew

install_system_packages() {
  local missing=() sudo=()
  PATH=$PATH:/usr/sbin:/sbin command -v ip > /dev/null || missing+=(iproute2)
  command -v unshare > /dev/null || missing+=(util-linux)
  command -v g++ > /dev/null || missing+=(g++)
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" apt-get install -qq -y "${missing[@]}"
}

# caft itself is not installed: it comes from PYTHONPATH, so that every clone can share the environment.
install_python_packages() {
  [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$cache/venv"
  "$python" - "$root/pyproject.toml" > "$cache/requirements.txt" <<'PYTHON'
import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
extras = project["optional-dependencies"]
print(*project["dependencies"], *extras["verl"], *extras["trl"], sep="\n")
print("pytest", "hypothesis", "openai", "setuptools-scm", "setuptools-rust", "wheel", sep="\n")
PYTHON
  local wanted
  wanted=$(cat "$cache/requirements.txt" "$root/constraints-engines.txt" | sha256sum)
  [ "$wanted" != "$(cat "$cache/installed" 2> /dev/null)" ] || return 0
  "$python" -m pip install --quiet -r "$cache/requirements.txt" -c "$root/constraints-engines.txt"
  echo "$wanted" > "$cache/installed"
}

mkdir -p "$cache"
kernels=$cache/kernels-$(grep -E '^(torch|vllm)==' "$root/constraints-engines.txt" | tr -d '=\n').so
(
  flock 9
  install_system_packages
  install_python_packages
  [ "$marks" = gpu ] || [ -f "$kernels" ] || "$here/build_kernels.sh" "$python" "$kernels"
) 9> "$cache/lock"

export PATH=$cache/venv/bin:$PATH PYTHONPATH=$root:$root/probes:$root/experiments:$root/tests:$here
if [ "$marks" != gpu ]; then
  export PYTHONPATH=$PYTHONPATH:$here/harness CPU_KERNELS=$kernels
  export VERL_PLATFORM=cpu VERL_USE_EXTERNAL_MODULES=cpu_harness.for_verl RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES=1
  export OMP_NUM_THREADS=1 VLLM_CPU_OMP_THREADS_BIND=nobind TORCHDYNAMO_DISABLE=1
fi
cd "$here"
pytest=(./loopback.sh "$python" -m pytest -c "$root/pyproject.toml" -p no:cacheprovider -p no:asyncio -m "$marks")
if [ $# -gt 0 ] || [ "$marks" = gpu ]; then exec "${pytest[@]}" "$@"; fi

# Two halves of about equal length run side by side, each with a network and processes of its own.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
first=(test_verl_study.py test_weights_engines.py test_plugins.py test_packing.py)
"${pytest[@]}" "${first[@]}" > "$log" 2>&1 &
status=0
"${pytest[@]}" "${first[@]/#/--ignore=}" || status=$?
wait $! || status=$?
cat "$log"
exit $status
