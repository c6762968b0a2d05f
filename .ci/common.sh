# Sourced by `run` and `full`. What they install for themselves goes under target/ci.

unset CARGO_TARGET_DIR
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/setup.sh"
cd "$root"
tools=$root/target/ci
# It comes with Chromium.
swiftshader=/usr/lib/chromium/vk_swiftshader_icd.json

python_packages() {
    python3 -c 'import ensurepip' 2>/dev/null || install_packages "There is no Python with venv" python3 python3-venv
    [ -d "$tools/venv" ] || python3 -m venv "$tools/venv"
    source "$tools/venv/bin/activate"
    pip install --quiet --disable-pip-version-check -r "$1"
}

python_tools() {
    command -v chromium >/dev/null || install_packages "The plan's page is tested in a browser" chromium
    python_packages tests/pytorch/requirements.txt
}

# Makes the package importable from the checkout, over the library of this build. A wheel would compile it all again.
use_python_package() {
    ln -sf "$root/target/$1/libtenure_native.so" python/tenure/_native.abi3.so
    export PYTHONPATH=$root/python
}
