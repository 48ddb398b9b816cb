#!/bin/sh
# Prints the pip options that find torch's CPU build, or nothing where pip should choose for itself.
# On Linux, PyPI's torch brings gigabytes of CUDA libraries, which only an NVIDIA GPU can use.
# Usage: torch-source.sh PIP

[ "$(uname -s)" = Linux ] || exit 0
nvidia-smi --list-gpus 2>/dev/null | grep GPU >/dev/null && exit 0
# Someone who has given pip an index or links of their own may have no way to reach another.
"$1" config list | grep -E "\.(index-url|extra-index-url|find-links|no-index)='." >/dev/null && exit 0
echo "--index-url https://download.pytorch.org/whl/cpu"
