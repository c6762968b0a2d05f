# Sourced by the other scripts: gets a C compiler, Rust and a GPU adapter where the machine has none.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$root/target}"
export PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
# Where this is unset, as in containers, Mesa prints an error that means nothing here.
export XDG_RUNTIME_DIR="${XDG_RUNTIME_DIR:-${TMPDIR:-/tmp}}"

# install_packages REASON PACKAGE...
install_packages() {
    local reason=$1 sudo=
    shift
    if ! command -v apt-get >/dev/null; then
        echo "$reason. Install your system's equivalent of Debian's $*, and run this again." >&2
        exit 1
    fi
    echo "$reason: installing $* with apt-get." >&2
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq >&2
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

# Software OpenGL does not count: the fast kernels for the CPU need Vulkan's subgroups.
has_adapter() {
    "$1" devices 2>/dev/null | grep '^[0-9]' | grep -v 'on Gl, a software driver' >/dev/null
}

rust() {
    command -v cc >/dev/null || install_packages "There is no C compiler" build-essential
    if ! command -v cargo >/dev/null; then
        command -v curl >/dev/null || install_packages "Rust's installer needs curl" curl ca-certificates
        echo "There is no Rust toolchain: installing one with rustup." >&2
        curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2
    fi
}

# From conda-forge where there is micromamba, which leaves the machine's Rust as it is, and otherwise from rustup.
rust_for_wasm() {
    rust
    if command -v micromamba >/dev/null; then
        local prefix=$CARGO_TARGET_DIR/web/rust
        [ -x "$prefix/bin/cargo" ] || micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge \
            rust=1.94 rust-std-wasm32-unknown-unknown >&2
        export PATH=$prefix/bin:$PATH
    else
        rustup target add wasm32-unknown-unknown >&2
    fi
}

# prepare FOLDER ARGUMENT...: builds with these arguments into target/FOLDER, and makes sure that there is an adapter.
prepare() {
    rust
    cargo build --locked --manifest-path "$root/Cargo.toml" "${@:2}"
    if [ "$(uname)" = Linux ] && ! has_adapter "$CARGO_TARGET_DIR/$1/tenure"; then
        install_packages "No GPU adapter was found, so Mesa's software driver will run on the CPU" \
            mesa-vulkan-drivers libvulkan1
    fi
}
