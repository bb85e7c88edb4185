#!/bin/bash
# Compile vLLM's own AVX2 kernels from its source package, since its wheel has none for a CPU.
# Usage: build_kernels.sh PYTHON OUT.so
set -euo pipefail
python=$1 out=$2
version=0.24.0 sha256=0862453adc1f3339f1a0c9dca1179c34d6ed6e118f87b6e5bddd120af614ac66
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
  "$python" -m pip download --quiet --no-deps --no-build-isolation --no-binary vllm vllm==$version
echo "$sha256  vllm-$version.tar.gz" | sha256sum --check --quiet
tar xzf vllm-$version.tar.gz --strip-components=1 vllm-$version/csrc
(cd csrc/cpu && "$python" generate_cpu_attn_dispatch.py > /dev/null)
# Leave out the oneDNN operators. vLLM then uses torch's own linear layers.
sed -i 's/^#if defined(__AVX512F__) || defined(__AVX2__) || *\\$/#if 0 || \\/' csrc/cpu/torch_bindings.cpp

torch=$("$python" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_paths()["include"])')
printf 'csrc/%s.cpp\n' moe/dynamic_4bit_int_moe_cpu \
  cpu/{torch_bindings,utils,spec_decode_utils,activation,layernorm,pos_encoding,cpu_attn,mla_decode,sgl-kernels/fla} |
  xargs -n 1 -P "$(nproc)" g++ -std=gnu++20 -O2 -w -fPIC -fopenmp -mavx2 -mf16c \
    -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DPy_LIMITED_API=3 \
    -Icsrc -I"$torch/include" -I"$torch/include/torch/csrc/api/include" -I"$headers" -c
g++ -shared -fopenmp ./*.o -L"$torch/lib" -ltorch_cpu -lc10 -o "$out.partial"
mv "$out.partial" "$out"
