# Sourced by `run` and `full`. What they install for themselves goes under target/ci.

unset CARGO_TARGET_DIR
export CARGO_INCREMENTAL=0
# Containers often set it, and each process that a test starts would then compile PyTorch's sources anew.
unset PYTHONDONTWRITEBYTECODE
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/setup.sh"
cd "$root"
tools=$root/target/ci
# It comes with Chromium.
swiftshader=/usr/lib/chromium/vk_swiftshader_icd.json

python_environment() {
    python3 -c 'import ensurepip' 2>/dev/null || install_packages "There is no Python with venv" python3 python3-venv
    [ -d "$tools/venv" ] || python3 -m venv "$tools/venv"
    source "$tools/venv/bin/activate"
}

python_packages() {
    pip install --quiet --no-compile --disable-pip-version-check -r "$1"
}

browser() {
    command -v chromium >/dev/null || install_packages "Pages and shaders are tested in a browser" chromium
}

# Makes the package importable from the checkout, over the library of this build. A wheel would compile it all again.
use_python_package() {
    ln -sf "$root/target/$1/libtenure_native.so" python/tenure/_native.abi3.so
    # What pip would write for torch to find the backend by.
    local record=$tools/entry-points/tenure-0.dist-info
    mkdir -p "$record"
    printf 'Name: tenure\nVersion: 0\n' >"$record/METADATA"
    sed -n 's/^\[project.entry-points.\(.*\)\]/[\1]/;T;N;s/"//gp' pyproject.toml >"$record/entry_points.txt"
    export PYTHONPATH=$root/python:$tools/entry-points
}
