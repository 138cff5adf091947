#!/usr/bin/env bash
# Copies into a folder what `make test-gpu` needs beyond torch, nvcc and CMake, from this Debian machine.
set -euo pipefail
shopt -s extglob
folder=$1

rm -rf "$folder"
mkdir -p "$folder/lib"
# Protobuf is linked as a shared library, so its archives stay behind.
dpkg-query --listfiles libeigen3-dev nlohmann-json3-dev libgtest-dev libgmock-dev libprotobuf-dev \
  protobuf-compiler | grep -E '^/usr/(bin|include|lib|share/(cmake|eigen3))/' | grep -v '/libproto' |
  cut -c 2- | tar -C / --no-recursion -c -T - | tar -C "$folder" -x
for library in /usr/lib/*/libproto{buf,buf-lite,c}.so.+([0-9]); do
  name=$(basename "$library")
  cp "$library" "$folder/lib"
  ln -s "../../lib/$name" "$folder/usr/lib/${name%.*}"
done

install() { "$PYTHON" -m pip install --quiet --disable-pip-version-check --no-compile --target "$@"; }
# Pure Python, so the other machine may have another version.
install "$folder/python" pytest lazy-loader
install "$folder/wheel" --no-deps onnx
(cd "$folder/wheel" && find onnx -regex '.*[.]\(h\|cc\|proto\|in\)' -exec cp --parents -t .. {} +)
rm -r "$folder/wheel"
du -sh "$folder"
